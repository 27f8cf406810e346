// The page's data, and the current route. The route is kept in the URL, so that a view can be shared.

/** @import { Fleet } from "./fleet.js" */
/** @import { Identity } from "./types.js" */

export const state = {
  /** @type {Fleet | null} */
  fleet: null,
  /** @type {Identity | null} */
  identity: null,
  needsLogin: false,
  /** Where people sign in, or empty if the daemon has no provider. */
  signInUrl: "",
  /** Why the last read of the status failed, or empty if it succeeded. */
  outage: "",
  /** When the status was last read successfully. */
  readAt: 0,
};

const DEFAULT_ROUTE = {
  tab: "fleet",
  q: "",
  rollout: "",
  show: "",
  cluster: "",
  range: "fit",
  kind: "",
  component: "",
  lagging: "",
};
export const route = { ...DEFAULT_ROUTE };

let draw = () => {};

export const redraw = () => draw();

/** @param {() => void} view is called now, and after every change */
export function start(view) {
  draw = view;
  const read = () => {
    const parameters = new URLSearchParams(location.hash.slice(1));
    for (const [name, fallback] of Object.entries(DEFAULT_ROUTE))
      Reflect.set(route, name, parameters.get(name) ?? fallback);
    draw();
  };
  addEventListener("hashchange", read);
  read();
}

/** @param {Partial<typeof DEFAULT_ROUTE>} change */
export function navigate(change) {
  Object.assign(route, change);
  const changed = Object.entries(route).filter(([name, value]) => value !== Reflect.get(DEFAULT_ROUTE, name));
  const url = `#${new URLSearchParams(changed)}`;
  // The Back button undoes a change of tab or cluster, but not each letter of a search.
  if (url !== location.hash && ("tab" in change || "cluster" in change)) history.pushState(null, "", url);
  else history.replaceState(null, "", url);
  draw();
}

// What the page knows, and where the reader is. The latter lives in the URL, so that a view can be shared.

/** @import { Fleet } from "./fleet.js" */
/** @import { Identity } from "./types.js" */

export const state = {
  /** @type {Fleet | null} */
  fleet: null,
  /** @type {Identity | null} */
  identity: null,
  needsLogin: false,
  /** Why the status could not be read last time. */
  outage: "",
  /** When it last could. */
  readAt: 0,
};

const HOME = { tab: "fleet", q: "", rollout: "", show: "", cluster: "", range: "fit", kind: "" };
export const route = { ...HOME };

let draw = () => {};

export const redraw = () => draw();

/** @param {() => void} view is called now, and after every change */
export function start(view) {
  draw = view;
  const read = () => {
    const given = new URLSearchParams(location.hash.slice(1));
    for (const [name, usual] of Object.entries(HOME)) Reflect.set(route, name, given.get(name) ?? usual);
    draw();
  };
  addEventListener("hashchange", read);
  read();
}

/** @param {Partial<typeof HOME>} change */
export function go(change) {
  Object.assign(route, change);
  const unusual = Object.entries(route).filter(([name, value]) => value !== Reflect.get(HOME, name));
  const url = `#${new URLSearchParams(unusual)}`;
  // Back undoes a change of tab or cluster, and not each letter of a search.
  if (url !== location.hash && ("tab" in change || "cluster" in change)) history.pushState(null, "", url);
  else history.replaceState(null, "", url);
  draw();
}

// The search and the filters. The chips are also the legend.

import { h, typed } from "./dom.js";
import { groupBy, isUnreachable, matcher, ORDER, STANDINGS } from "./fleet.js";
import { number } from "./format.js";
import { button, mark } from "./parts.js";
import { go, route } from "./state.js";

/** @import { View } from "./dom.js" */
/** @import { Fleet, Item } from "./fleet.js" */

/** These have a chip only while they apply, so that the rest fit on one line. */
const RARE = ["unhealthy", "unreverted", "reverting"];

export const isFiltered = () => Boolean(route.q || route.rollout || route.show);

/** @param {Fleet} fleet */
function searched({ items, clusters }) {
  const matches = matcher(route.q);
  return items.filter(({ rollout, upgrade, text }) => {
    const cluster = clusters.get(upgrade.cluster);
    const more = cluster && isUnreachable(cluster) ? " unreachable" : "";
    return (!route.rollout || rollout.name === route.rollout) && matches(text + more);
  });
}

/** @type {(fleet: Fleet) => Item[]} */
export const filtered = (fleet) => searched(fleet).filter((it) => !route.show || it.standing === route.show);

/** @type {(name: "rollout" | "kind", all: string, choices: string[]) => View} */
export function choice(name, all, choices) {
  const onchange = (/** @type {Event} */ event) => go({ [name]: typed(event) });
  // A link may name one that is gone. It stays in the list, or the filter could not be seen.
  const options = [...new Set(["", ...choices, route[name]])];
  return h(
    "select",
    { "aria-label": name, value: route[name], onchange },
    options.map((value) => h("option", { key: value, value }, value || all)),
  );
}

/** @type {(fleet: Fleet, extra?: View) => View} */
export function filters(fleet, extra) {
  const groups = groupBy(searched(fleet), (it) => it.standing);
  const chips = ORDER.map((standing) => {
    const [amount, isOn] = [groups.get(standing)?.length ?? 0, route.show === standing];
    if (!amount && !isOn && RARE.includes(standing)) return false;
    return button(
      [mark(standing), STANDINGS[standing], h("b", {}, number(amount))],
      () => go({ show: isOn ? "" : standing }),
      { class: amount ? "chip" : "chip none", "aria-pressed": String(isOn) },
    );
  });
  const rollouts = fleet.status.rollouts.map((it) => it.name);
  return h(
    "search",
    { class: "filters" },
    h("input", {
      id: "search",
      type: "search",
      placeholder: extra ? "A cluster's name, or words on this page" : "Search name, label=value or reason",
      "aria-label": "Search",
      "aria-keyshortcuts": "/",
      "data-test": "search",
      value: route.q,
      oninput: (/** @type {Event} */ event) => go({ q: typed(event) }),
    }),
    choice("rollout", "All rollouts", rollouts),
    extra ?? h("div", { class: "chips" }, chips),
    isFiltered() && button("Clear", () => go({ q: "", rollout: "", show: "" }), { class: "link" }),
  );
}

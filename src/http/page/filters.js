// The search box and the filters. The filter chips also serve as the legend.

import { h, inputValue } from "./dom.js";
import { CATEGORIES, CATEGORY_ORDER, groupBy, isUnreachable, matcher } from "./fleet.js";
import { number } from "./format.js";
import { navigate, route } from "./state.js";
import { button, icon } from "./widgets.js";

/** @import { View } from "./dom.js" */
/** @import { Fleet, Item } from "./fleet.js" */

/** These categories have a chip only while an upgrade is in them, so that the other chips fit on one line. */
const RARE_CATEGORIES = ["unhealthy", "unreverted", "reverting"];

export const isFiltered = () => Boolean(route.q || route.rollout || route.show);

/** @param {Fleet} fleet */
function searched({ items, clusters }) {
  const matches = matcher(route.q);
  return items.filter(({ rollout, upgrade, text }) => {
    const cluster = clusters.get(upgrade.cluster);
    const extraText = cluster && isUnreachable(cluster) ? " unreachable" : "";
    return (!route.rollout || rollout.name === route.rollout) && matches(text + extraText);
  });
}

/** @type {(fleet: Fleet) => Item[]} */
export const filtered = (fleet) => searched(fleet).filter((item) => !route.show || item.category === route.show);

/** @type {(name: "rollout" | "kind", all: string, choices: string[]) => View} */
export function selectFilter(name, all, choices) {
  const onchange = (/** @type {Event} */ event) => navigate({ [name]: inputValue(event) });
  // A URL may name a value that no longer exists. The value stays in the list, so that the active filter is visible.
  const options = [...new Set(["", ...choices, route[name]])];
  return h(
    "select",
    { "aria-label": name, value: route[name], onchange },
    options.map((value) => h("option", { key: value, value }, value || all)),
  );
}

/** @type {(fleet: Fleet, extra?: View) => View} */
export function filters(fleet, extra) {
  const groups = groupBy(searched(fleet), (item) => item.category);
  const chips = CATEGORY_ORDER.map((category) => {
    const amount = groups.get(category)?.length ?? 0;
    const isOn = route.show === category;
    if (!amount && !isOn && RARE_CATEGORIES.includes(category)) return false;
    return button(
      [icon(category), CATEGORIES[category], h("b", {}, number(amount))],
      () => navigate({ show: isOn ? "" : category }),
      { class: amount ? "chip" : "chip none", "aria-pressed": String(isOn) },
    );
  });
  const rollouts = fleet.status.rollouts.map((rollout) => rollout.name);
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
      oninput: (/** @type {Event} */ event) => navigate({ q: inputValue(event) }),
    }),
    selectFilter("rollout", "All rollouts", rollouts),
    extra ?? h("div", { class: "chips" }, chips),
    isFiltered() && button("Clear", () => navigate({ q: "", rollout: "", show: "" }), { class: "link" }),
  );
}

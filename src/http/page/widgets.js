// Small widgets that several views share.

import { h } from "./dom.js";
import { fullTime, humanize, relative } from "./format.js";
import { navigate } from "./state.js";

/** @import { Child, Props, View } from "./dom.js" */

/** The category of each phase of a run or wave, result of an attempt, and kind of event. */
const CATEGORY_BY_NAME = new Map(
  Object.entries({
    failed: "Halted Failed RollbackFailed failed rollback_failed",
    unhealthy: "Incident Unhealthy",
    reverting: "RollingBack",
    back: "RolledBack rolled_back",
    stuck: "Incomplete Deferred Unreachable Warning Degraded",
    moving: "Progressing Soaking Upgrading",
    done: "Completed Upgraded UpToDate Reachable succeeded",
    out: "Aborted Superseded Skipped Cancelled",
    held: "Paused WaitingForApproval Pause",
  }).flatMap(([category, names]) => names.split(" ").map((name) => [name, category])),
);

/** @param {string} name */
export const categoryOfName = (name) => CATEGORY_BY_NAME.get(name) ?? "waiting";

/** @param {string} category */
export const icon = (category) => h("span", { class: `icon ${category}`, "aria-hidden": "true" });

/** @param {string} phase */
export const badge = (phase, category = categoryOfName(phase)) =>
  h("span", { class: `badge ${category}` }, icon(category), humanize(phase));

/** @type {(label: Child, onclick: (event: Event) => void, props?: Props) => View} */
export const button = (label, onclick, props = {}) =>
  h("button", { type: "button", class: "button", onclick, ...props }, label);

/** @param {string} cluster */
export const clusterLink = (cluster) => button(cluster, () => navigate({ cluster }), { class: "link", key: cluster });

/** @param {string} at */
export const timeElement = (at) => h("time", { datetime: at, title: fullTime(at) }, relative(at));

/**
 * Renders text in backticks as code, because the daemon quotes commands that way.
 * @param {string} message
 */
export const withCode = (message) =>
  message.split(/`([^`]+)`/).map((piece, index) => (index % 2 ? h("code", {}, piece) : piece));

/** @param {Child[]} message */
export const empty = (...message) => h("p", { class: "empty" }, message);

/** @type {(label: string, entries: Child[]) => Child} */
export const menu = (label, entries) =>
  entries.some(Boolean) &&
  h(
    "details",
    { class: "menu" },
    h("summary", { class: "button", "aria-label": label, title: label }, "···"),
    h("div", {}, entries),
  );

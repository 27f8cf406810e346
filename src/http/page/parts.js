// Small pieces that several views share.

import { h } from "./dom.js";
import { moment, relative, words } from "./format.js";
import { go } from "./state.js";

/** @import { Child, Props, View } from "./dom.js" */

/** For phases of runs and waves, results of attempts, and kinds of events. */
const MARKS = new Map(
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
  }).flatMap(([standing, names]) => names.split(" ").map((name) => [name, standing])),
);

/** @param {string} name */
export const standingOf = (name) => MARKS.get(name) ?? "waiting";

/** @param {string} standing */
export const mark = (standing) => h("span", { class: `mark ${standing}`, "aria-hidden": "true" });

/** @param {string} phase */
export const badge = (phase, standing = standingOf(phase)) =>
  h("span", { class: `badge ${standing}` }, mark(standing), words(phase));

/** @type {(label: Child, onclick: (event: Event) => void, props?: Props) => View} */
export const button = (label, onclick, props = {}) =>
  h("button", { type: "button", class: "button", onclick, ...props }, label);

/** @param {string} cluster */
export const clusterLink = (cluster) => button(cluster, () => go({ cluster }), { class: "link", key: cluster });

/** @param {string} at */
export const when = (at) => h("time", { datetime: at, title: moment(at) }, relative(at));

/**
 * The daemon quotes commands in backticks.
 * @param {string} message
 */
export const prose = (message) => message.split(/`([^`]+)`/).map((it, index) => (index % 2 ? h("code", {}, it) : it));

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

// The side panel for one cluster: why its upgrades wait, their progress, its conditions and its history.

import { canExcuse, canRepair, canRetry, canRollBack, canSkip } from "./commands.js";
import { h } from "./dom.js";
import { eventRow } from "./events.js";
import { CATEGORIES, isLate, isProblem, isRollbackWaiting, isUnreachable } from "./fleet.js";
import { duration, humanize, shortTime } from "./format.js";
import { resource } from "./live.js";
import { navigate } from "./state.js";
import { steerButton } from "./steer.js";
import { badge, button, empty, icon, timeElement, withCode } from "./widgets.js";

/** @import { Child, View } from "./dom.js" */
/** @import { Fleet, Item } from "./fleet.js" */
/** @import { Attempt, Cluster, ClusterChange, Condition, EventPage, Wait } from "./types.js" */

/** Short advice for each reason. The documentation of reasons has the full text. */
const ADVICE = new Map(
  Object.entries({
    Unreachable: "fleetup keeps trying to connect. Check the network and the credentials.",
    Unhealthy: "The upgrade starts automatically once the target and its checks are healthy.",
    DisruptionBudget: "Loosen the PodDisruptionBudget, or fix the unready pod that uses it up.",
    Locked: "Look for a second daemon, or a cluster that is listed twice.",
    StaleStatus: "Check the target's controller, which has not updated the status.",
    PodFaulty: "Look at the pod's logs and events before you retry.",
    RollbackFailed: "Roll back again, or retry and allow the upgrade to start while the target is unhealthy.",
    FailedBefore: "This version failed in an earlier run. Retry to start it anyway.",
    SoakFailed:
      "The target became unhealthy after its upgrade. Unless it is rolled back already, roll it back, or fix it and retry.",
    HookFailed: "Read the hook's output in the events. A retry runs the hooks again.",
    HookBackOff: "Fix the cause in the message. A retry starts the next attempt now.",
    OutcomeUnknown: "Check how far the program got. A retry runs the program again.",
    UpgradedUnhealthy:
      "The run continues automatically once those targets are healthy. Fix them, roll them back, or excuse them.",
    WindowBreached: "Retry, or move `upgradeAt`.",
    NoWindow: "Add a window that selects this cluster.",
    NoWave: "Add a wave that selects this cluster.",
    NoCanary: "Check the selector, or approve the wave without a canary.",
    FleetFileStale: "If this lasts, run `fleetup check`.",
  }),
);
const INCIDENT_ADVICE = "The incident ends after `stableFor` of health. Fix the target, roll it back, or excuse it.";
const STEPS = ["preparation", "request", "control_plane", "workers", "verification"];

/** @type {ReturnType<typeof resource<{attempts: Attempt[]}>>} */
const readAttempts = resource("history", 0);
/** @type {ReturnType<typeof resource<{changes: ClusterChange[]}>>} */
const readChanges = resource("changes", 0);
/** @type {ReturnType<typeof resource<EventPage>>} */
const readEvents = resource("events", 0);

/** @type {(wait: Wait, category: string) => View} */
function blocker(wait, category) {
  const isIncident = category === "unhealthy" && wait.reason === "Unhealthy";
  const advice = isIncident ? INCIDENT_ADVICE : ADVICE.get(wait.reason);
  return h(
    "div",
    { class: `callout ${isProblem(wait) ? category : "waiting"}` },
    h("p", {}, h("strong", {}, `${wait.reason}: `), withCode(wait.message)),
    advice && h("p", { class: "muted" }, withCode(advice)),
  );
}

/** @type {(label: string, names: string[], reached: number, currentCategory: string) => View} */
function stepper(label, names, reached, currentCategory) {
  const step = (/** @type {string} */ name, /** @type {number} */ index) => {
    const category = index < reached ? "done" : index === reached ? currentCategory : "waiting";
    return h("li", { "aria-current": index === reached && "step" }, icon(category), name);
  };
  return h("ol", { class: "steps", "aria-label": label }, names.map(step));
}

/** @param {Item} item */
function steps({ upgrade, category }) {
  const { step, path, running, progress } = upgrade;
  const hasSteps = upgrade.target.startsWith("clusterversion/") || STEPS.includes(step ?? "");
  const [names, at] = hasSteps
    ? [STEPS.map(humanize), STEPS.indexOf(step ?? "")]
    : [["Preflight", "Rollout", "Stabilizing"], progress ? (upgrade.reason === "Stabilizing" ? 2 : 1) : 0];
  // The status does not say at which step an attempt ended badly.
  const isKnown = upgrade.phase === "Upgraded" || ["New", "Pending", "Deferred", "Upgrading"].includes(upgrade.phase);
  return [
    path.length > 1 && stepper("Versions on the way", path, path.indexOf(running ?? "") + 1, category),
    isKnown && stepper("Steps", names, upgrade.phase === "Upgraded" ? names.length : at, category),
    progress &&
      progress.total > 0 &&
      h(
        "label",
        { class: "progress" },
        h("progress", { max: progress.total, value: progress.done }),
        `${progress.done} of ${progress.total}`,
      ),
  ];
}

/** @param {Item} item */
function commandButtons({ rollout, upgrade }) {
  const skip = canExcuse(upgrade) && !isLate(upgrade) ? "excuse" : undefined;
  const rollback = isRollbackWaiting(upgrade) ? "now" : undefined;
  return [
    (canRetry(upgrade) || canRepair(upgrade)) &&
      steerButton({ verb: "retry", rollout, upgrade }, { "data-test": "retry" }),
    canSkip(upgrade) && steerButton({ verb: "skip", variant: skip, rollout, upgrade }, { "data-test": "skip" }),
    canRollBack(rollout, upgrade) &&
      steerButton({ verb: "rollback", variant: rollback, rollout, upgrade }, { "data-test": "rollback" }),
  ];
}

/** @param {Item} item */
function upgradeSection(item) {
  const { rollout, upgrade, category } = item;
  const { from, to, stream, startedAt, completedAt, expectedStart, expectedEnd } = upgrade;
  const timeWithAge = (/** @type {string | null} */ at) =>
    at && [shortTime(at), h("span", { class: "muted" }, " · ", timeElement(at))];
  const label = category === "unhealthy" || category === "unreverted" ? CATEGORIES[category] : upgrade.phase;
  /** @type {Record<string, Child>} */
  const facts = {
    Target: upgrade.target,
    Version: `${from && from !== to ? `${from} → ` : ""}${to}${stream === "unknown" ? "" : ` (${stream})`}`,
    Running: upgrade.running,
    Wave: upgrade.wave,
    "Reported state": upgrade.state,
    "Unhealthy since": timeWithAge(upgrade.incident?.since ?? null),
    Excused: upgrade.excused && "The wave's soak continues without this target",
    "Failure budget":
      upgrade.countsAsFailure && `Counts against maxFailures${isLate(upgrade) ? ", since it finished late" : ""}`,
    Held: upgrade.held,
    Started: timeWithAge(startedAt),
    Ended: timeWithAge(completedAt),
    "Expected start": !upgrade.progress && timeWithAge(expectedStart),
    "Expected end": timeWithAge(expectedEnd),
    "Alerts fired": upgrade.alerts?.join(", "),
  };
  return h(
    "section",
    { key: item.key },
    h("header", {}, h("h3", { class: "grow" }, `${rollout.name} ${to}`), badge(label, category)),
    upgrade.blockers.map((wait) => blocker(wait, category)),
    upgrade.warnings.map((message) => blocker({ reason: "Warning", message }, "stuck")),
    steps(item),
    h(
      "dl",
      {},
      Object.entries(facts).map(([name, value]) => value && [h("dt", {}, name), h("dd", {}, value)]),
    ),
    h("div", { class: "actions" }, commandButtons(item)),
  );
}

/** @param {Condition} condition */
function conditionRow({ type, status, reason, message, lastTransitionTime }) {
  const isBad =
    status === "Unknown" || (type === "Degraded" ? status === "True" : type === "Available" && status === "False");
  const category = isBad ? "stuck" : type !== "Progressing" ? "done" : status === "True" ? "moving" : "waiting";
  const label = { True: type, False: `Not ${type.toLowerCase()}` }[status] ?? `${type}: unknown`;
  return h(
    "li",
    {},
    icon(category),
    h("span", { class: "grow", title: reason }, label),
    h("span", { class: "muted" }, timeElement(lastTransitionTime)),
    message && h("p", { class: "muted" }, message),
  );
}

/** @param {Cluster} cluster */
const conditions = ({ components }) =>
  components.length
    ? components.map((component) => [
        h("h4", {}, component.name),
        h("ul", { class: "rows" }, component.conditions.map(conditionRow)),
      ])
    : h("p", { class: "muted" }, "No conditions have been read.");

/** @param {Attempt} attempt */
function attemptRow({ id, rollout, from, to, result, message, startedAt, completedAt }) {
  const took = completedAt && ` · took ${duration(Date.parse(completedAt) - Date.parse(startedAt))}`;
  return h(
    "li",
    { key: id },
    badge(result ?? "Upgrading"),
    h("span", { class: "grow" }, `${rollout} ${from} → ${to}`),
    h("p", { class: "muted" }, shortTime(startedAt), took, message && ` · ${message}`),
  );
}

/** @param {ClusterChange} change */
function changeRow({ id, rollout, target, from, to, result, startedAt, undo, noUndo }) {
  // Browsers offer the clipboard only over HTTPS and on loopback.
  const copy = undo && navigator.clipboard && button("Copy", () => navigator.clipboard.writeText(undo));
  return h(
    "li",
    { key: id },
    badge(result ?? "Upgrading"),
    h("span", { class: "grow" }, `${rollout} ${from} → ${to}`),
    copy,
    h("p", { class: "muted" }, `${shortTime(startedAt)} · ${target}`),
    undo
      ? h("p", {}, "To undo: ", h("code", { "data-test": "undo" }, undo))
      : h("p", { class: "muted" }, "No undo: ", withCode(noUndo ?? "")),
  );
}

/** @type {(title: string, rows: View[] | undefined, error: string | undefined) => View} */
function listing(title, rows, error) {
  const placeholder = h("p", { class: "muted" }, error ?? (rows ? "None yet." : "Loading…"));
  return h("section", {}, h("h3", {}, title), rows?.length ? h("ol", { class: "rows" }, rows) : placeholder);
}

/** @type {(fleet: Fleet, name: string) => View} */
export function detail(fleet, name) {
  const cluster = fleet.clusters.get(name);
  const items = fleet.items.filter((item) => item.upgrade.cluster === name);
  const attempts = readAttempts({ only: "attempts", cluster: name, limit: 20 });
  const changes = readChanges({ cluster: name });
  const events = readEvents({ cluster: name, limit: 30 });
  const labels = Object.entries(cluster?.labels ?? {})
    .filter(([label]) => label !== "name")
    .map(([label, value]) =>
      button(`${label}=${value}`, () => navigate({ q: `${label}=${value}` }), { class: "label" }),
    );
  const isUnreachableShown = items.some((item) => item.mainWait.reason === "Unreachable");
  return h(
    "aside",
    { key: name, id: "detail", tabindex: -1, "aria-label": `Cluster ${name}`, "data-test": "detail" },
    h(
      "header",
      {},
      h("h2", {}, name),
      cluster &&
        (cluster.reachable || isUnreachable(cluster)) &&
        badge(cluster.reachable ? "Reachable" : "Unreachable"),
      button("Close", () => navigate({ cluster: "" }), { "data-test": "close-detail" }),
    ),
    cluster
      ? h(
          "section",
          {},
          !cluster.reachable && !isUnreachableShown && h("p", { class: "callout stuck" }, cluster.message),
          cluster.kubernetesVersion && h("p", { class: "muted" }, `Kubernetes ${cluster.kubernetesVersion}`),
          h("div", { class: "chips" }, labels),
        )
      : empty("This cluster is not in the fleet file."),
    items.map(upgradeSection),
    listing("Changes in the last 24 hours", changes.value?.changes.map(changeRow), changes.error),
    cluster && h("section", {}, h("h3", {}, "Conditions"), conditions(cluster)),
    listing("Attempts", attempts.value?.attempts.map(attemptRow).reverse(), attempts.error),
    listing(
      "Latest events",
      events.value?.events.map((event) => eventRow(event, false)),
      events.error,
    ),
  );
}

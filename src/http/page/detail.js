// One cluster: why it waits, how far it has come, its conditions and its history.

import { h } from "./dom.js";
import { eventRow } from "./events.js";
import { isLate, isRollbackWaiting, isTrouble, isUnreachable, STANDINGS } from "./fleet.js";
import { duration, stamp, words } from "./format.js";
import { resource } from "./live.js";
import { canExcuse, canRepair, canRetry, canRollBack, canSkip } from "./offers.js";
import { badge, button, empty, mark, prose, when } from "./parts.js";
import { go } from "./state.js";
import { steer } from "./steer.js";

/** @import { Child, View } from "./dom.js" */
/** @import { Fleet, Item } from "./fleet.js" */
/** @import { Attempt, Cluster, Condition, EventPage, Wait } from "./types.js" */

/** The gist of "What to do" in docs/phases.md. */
const ADVICE = new Map(
  Object.entries({
    Unreachable: "It is tried again by itself. Check the network and the credentials.",
    Unhealthy: "It starts by itself once the target and its checks are well.",
    DisruptionBudget: "Loosen the budget, or mend the pod that uses it up.",
    Locked: "Look for a second daemon, or a cluster that is listed twice.",
    StaleStatus: "Look at the controller.",
    PodFaulty: "Look at the pod's logs and events before you retry.",
    RollbackFailed: "Roll back again, or retry and let it start while unhealthy.",
    FailedBefore: "Retry, if you mean it.",
    SoakFailed: "It went bad after its upgrade. Unless it is rolled back already, roll back, or mend it and retry.",
    OutcomeUnknown: "See how far the program came. A retry runs it again.",
    UpgradedUnhealthy: "It goes on by itself once those targets are well. Mend them, roll them back, or excuse them.",
    WindowBreached: "Retry, or move `upgradeAt`.",
    NoWindow: "Add a window that selects this cluster.",
    NoWave: "Add a wave that selects this cluster.",
    NoCanary: "Check the selector, or approve the wave without a canary.",
    FleetFileStale: "If this lasts, run `fleetup check`.",
  }),
);
const INCIDENT_ADVICE = "The incident ends after `stableFor` of health. Mend it, roll it back, or excuse it.";
const STEPS = ["preparation", "request", "control_plane", "workers", "verification"];

/** @type {ReturnType<typeof resource<{attempts: Attempt[]}>>} */
const readAttempts = resource("history", 0);
/** @type {ReturnType<typeof resource<EventPage>>} */
const readEvents = resource("events", 0);

/** @type {(wait: Wait, standing: string) => View} */
function blocker(wait, standing) {
  const isIncident = standing === "unhealthy" && wait.reason === "Unhealthy";
  const advice = isIncident ? INCIDENT_ADVICE : ADVICE.get(wait.reason);
  return h(
    "div",
    { class: `callout ${isTrouble(wait) ? standing : "waiting"}` },
    h("p", {}, h("strong", {}, `${wait.reason}: `), prose(wait.message)),
    advice && h("p", { class: "muted" }, prose(advice)),
  );
}

/** @type {(label: string, names: string[], reached: number, present: string) => View} */
function stepper(label, names, reached, present) {
  const step = (/** @type {string} */ name, /** @type {number} */ index) => {
    const standing = index < reached ? "done" : index === reached ? present : "waiting";
    return h("li", { "aria-current": index === reached && "step" }, mark(standing), name);
  };
  return h("ol", { class: "steps", "aria-label": label }, names.map(step));
}

/** @param {Item} item */
function steps({ upgrade, standing }) {
  const { step, path, running, progress } = upgrade;
  const hasSteps = upgrade.target.startsWith("clusterversion/") || STEPS.includes(step ?? "");
  const [names, at] = hasSteps
    ? [STEPS.map(words), STEPS.indexOf(step ?? "")]
    : [["Preflight", "Rollout", "Stabilizing"], progress ? (upgrade.reason === "Stabilizing" ? 2 : 1) : 0];
  // The status does not say at which step an attempt ended badly.
  const isKnown = upgrade.phase === "Upgraded" || ["New", "Pending", "Deferred", "Upgrading"].includes(upgrade.phase);
  return [
    path.length > 1 && stepper("Versions on the way", path, path.indexOf(running ?? "") + 1, standing),
    isKnown && stepper("Steps", names, upgrade.phase === "Upgraded" ? names.length : at, standing),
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
function verbs({ rollout, upgrade }) {
  const skip = canExcuse(upgrade) && !isLate(upgrade) ? "excuse" : undefined;
  const rollback = isRollbackWaiting(upgrade) ? "now" : undefined;
  return [
    (canRetry(upgrade) || canRepair(upgrade)) && steer({ verb: "retry", rollout, upgrade }, { "data-test": "retry" }),
    canSkip(upgrade) && steer({ verb: "skip", variant: skip, rollout, upgrade }, { "data-test": "skip" }),
    canRollBack(rollout, upgrade) &&
      steer({ verb: "rollback", variant: rollback, rollout, upgrade }, { "data-test": "rollback" }),
  ];
}

/** @param {Item} item */
function upgradeSection(item) {
  const { rollout, upgrade, standing } = item;
  const { from, to, stream, startedAt, completedAt, expectedStart, expectedEnd } = upgrade;
  const both = (/** @type {string | null} */ at) => at && [stamp(at), h("span", { class: "muted" }, " · ", when(at))];
  const label = standing === "unhealthy" || standing === "unreverted" ? STANDINGS[standing] : upgrade.phase;
  /** @type {Record<string, Child>} */
  const facts = {
    Target: upgrade.target,
    Version: `${from && from !== to ? `${from} → ` : ""}${to}${stream === "unknown" ? "" : ` (${stream})`}`,
    Running: upgrade.running,
    Wave: upgrade.wave,
    "Its own state": upgrade.state,
    "Unhealthy since": both(upgrade.incident?.since ?? null),
    Excused: upgrade.excused && "Its wave's soak goes on without it",
    "Failure budget":
      upgrade.countsAsFailure && `It counts against maxFailures${isLate(upgrade) ? ", since it finished late" : ""}`,
    Held: upgrade.held,
    Started: both(startedAt),
    Ended: both(completedAt),
    "Expected start": !upgrade.progress && both(expectedStart),
    "Expected end": both(expectedEnd),
    "Alerts fired": upgrade.alerts?.join(", "),
  };
  return h(
    "section",
    { key: item.key },
    h("header", {}, h("h3", { class: "grow" }, `${rollout.name} ${to}`), badge(label, standing)),
    upgrade.blockers.map((wait) => blocker(wait, standing)),
    upgrade.warnings.map((message) => blocker({ reason: "Warning", message }, "stuck")),
    steps(item),
    h(
      "dl",
      {},
      Object.entries(facts).map(([name, value]) => value && [h("dt", {}, name), h("dd", {}, value)]),
    ),
    h("div", { class: "actions" }, verbs(item)),
  );
}

/** @param {Condition} condition */
function conditionRow({ type, status, reason, message, lastTransitionTime }) {
  const isBad =
    status === "Unknown" || (type === "Degraded" ? status === "True" : type === "Available" && status === "False");
  const standing = isBad ? "stuck" : type !== "Progressing" ? "done" : status === "True" ? "moving" : "waiting";
  const label = { True: type, False: `Not ${type.toLowerCase()}` }[status] ?? `${type}: unknown`;
  return h(
    "li",
    {},
    mark(standing),
    h("span", { class: "grow", title: reason }, label),
    h("span", { class: "muted" }, when(lastTransitionTime)),
    message && h("p", { class: "muted" }, message),
  );
}

/** @param {Cluster} cluster */
const conditions = ({ components }) =>
  components.length
    ? components.map((it) => [h("h4", {}, it.name), h("ul", { class: "rows" }, it.conditions.map(conditionRow))])
    : h("p", { class: "muted" }, "None has been read.");

/** @param {Attempt} attempt */
function attemptRow({ id, rollout, from, to, result, message, startedAt, completedAt }) {
  const took = completedAt && ` · took ${duration(Date.parse(completedAt) - Date.parse(startedAt))}`;
  return h(
    "li",
    { key: id },
    badge(result ?? "Upgrading"),
    h("span", { class: "grow" }, `${rollout} ${from} → ${to}`),
    h("p", { class: "muted" }, stamp(startedAt), took, message && ` · ${message}`),
  );
}

/** @type {(title: string, rows: View[] | undefined, error: string | undefined) => View} */
function listing(title, rows, error) {
  const instead = h("p", { class: "muted" }, error ?? (rows ? "None yet." : "Loading…"));
  return h("section", {}, h("h3", {}, title), rows?.length ? h("ol", { class: "rows" }, rows) : instead);
}

/** @type {(fleet: Fleet, name: string) => View} */
export function detail(fleet, name) {
  const cluster = fleet.clusters.get(name);
  const items = fleet.items.filter((it) => it.upgrade.cluster === name);
  const attempts = readAttempts({ only: "attempts", cluster: name, limit: 20 });
  const events = readEvents({ cluster: name, limit: 30 });
  const labels = Object.entries(cluster?.labels ?? {})
    .filter(([label]) => label !== "name")
    .map(([label, value]) => button(`${label}=${value}`, () => go({ q: `${label}=${value}` }), { class: "label" }));
  const isSaid = items.some((it) => it.why.reason === "Unreachable");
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
      button("Close", () => go({ cluster: "" }), { "data-test": "close-detail" }),
    ),
    cluster
      ? h(
          "section",
          {},
          !cluster.reachable && !isSaid && h("p", { class: "callout stuck" }, cluster.message),
          cluster.kubernetesVersion && h("p", { class: "muted" }, `Kubernetes ${cluster.kubernetesVersion}`),
          h("div", { class: "chips" }, labels),
        )
      : empty("It is not in the fleet file."),
    items.map(upgradeSection),
    cluster && h("section", {}, h("h3", {}, "Conditions"), conditions(cluster)),
    listing("Attempts", attempts.value?.attempts.map(attemptRow).reverse(), attempts.error),
    listing(
      "Latest events",
      events.value?.events.map((it) => eventRow(it, false)),
      events.error,
    ),
  );
}

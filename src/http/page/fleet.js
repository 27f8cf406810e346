// Interprets the status: the category of each upgrade, and which upgrades a search matches.

/** @import { Cluster, Rollout, Status, Upgrade, Wait, Wave } from "./types.js" */
/**
 * An `Item` is one upgrade. Its `mainWait` is the wait to show first, and `text` is what a search looks through.
 * @typedef {keyof typeof CATEGORIES} Category
 * @typedef {{key: string, rollout: Rollout, upgrade: Upgrade, category: Category, mainWait: Wait, text: string}} Item
 * @typedef {{status: Status, items: Item[], clusters: Map<string, Cluster>}} Fleet
 */

/**
 * The categories of upgrades and their labels, worst first. A key is also a CSS class and a value of `show` in URLs.
 */
export const CATEGORIES = {
  failed: "Failed",
  unhealthy: "Unhealthy",
  unreverted: "Waiting to roll back",
  reverting: "Rolling back",
  back: "Rolled back",
  stuck: "Stuck",
  moving: "Upgrading",
  waiting: "Waiting",
  done: "Done",
  out: "Left out",
};
export const CATEGORY_ORDER = /** @type {Category[]} */ (Object.keys(CATEGORIES));

/** @type {Record<string, Category>} */
const CATEGORY_BY_PHASE = {
  Failed: "failed",
  RollbackFailed: "failed",
  RollingBack: "reverting",
  RolledBack: "back",
  Deferred: "stuck",
  Upgrading: "moving",
  Upgraded: "done",
  UpToDate: "done",
  Skipped: "out",
  Cancelled: "out",
};

/** The reasons that occur in a rollout that goes to plan. Any other reason, even an unknown one, is a problem. */
const EXPECTED_REASONS = new Set(
  `NotBefore OutsideWindow Frozen WaitingForWave WaitingForRollout WaitingForRecovery WaitingForApproval WaitingForSlot
  ClusterBusy Paused Halted Stopping NoCanary Soaking Deferred InProgress Stabilizing AheadOfTarget NotFrom NoMatch
  Skipped Recalled Aborted Superseded Removed FleetFileStale UpgradedUnhealthy CheckRunning GuardRemoved
  WaitingForImage WaitingForVersion Blocked WaitingForReview`.split(/\s+/),
);

/** @param {Wait} wait */
export const isProblem = (wait) => !EXPECTED_REASONS.has(wait.reason);

/** @param {Upgrade} upgrade */
export const isRollbackWaiting = ({ phase, progress }) => phase === "RollingBack" && !progress;

/**
 * Whether the target is healthy on the new version, but missed its deadline on the way.
 * @param {Upgrade} upgrade
 */
export const isLate = ({ phase, countsAsFailure }) => phase === "Upgraded" && countsAsFailure;

/** @param {Item} item */
export function needsAttention({ category, upgrade, mainWait }) {
  // A manual rollback is no news to the person who asked for it, unless it may wait for days.
  const mayWaitLong = upgrade.blockers.some((wait) => ["OutsideWindow", "Frozen", "Paused"].includes(wait.reason));
  if (category === "unreverted" && mayWaitLong) return true;
  if (["unreverted", "reverting", "back"].includes(category)) return isProblem(mainWait);
  return ["failed", "unhealthy", "stuck"].includes(category);
}

/** @param {Cluster} cluster */
export const isUnreachable = (cluster) => !cluster.reachable && cluster.message !== "not probed yet";

/** @param {Rollout} rollout */
export const isActive = (rollout) => ["Progressing", "Paused", "Halted"].includes(rollout.phase);

/**
 * The wait that only an approval can end, if the wave has such a wait now.
 * @type {(rollout: Rollout, wave: Wave) => Wait | undefined}
 */
export function approvalDue(rollout, wave) {
  if (!isActive(rollout)) return undefined;
  if (wave.phase === "WaitingForApproval" || wave.reason === "NoCanary") return wave;
  return rollout.upgrades.find((upgrade) => upgrade.wave === wave.name && upgrade.reason === "NoCanary");
}

/** @type {(upgrade: Upgrade, hasProblem: boolean) => Category} */
function categoryOf(upgrade, hasProblem) {
  if (upgrade.incident) return "unhealthy";
  if (isRollbackWaiting(upgrade)) return "unreverted";
  const byPhase = CATEGORY_BY_PHASE[upgrade.phase] ?? "waiting";
  return hasProblem && ["moving", "waiting", "done"].includes(byPhase) ? "stuck" : byPhase;
}

/** @type {(rollout: Rollout, upgrade: Upgrade, cluster: Cluster | undefined) => Item} */
function itemOf(rollout, upgrade, cluster) {
  const problem = upgrade.blockers.find(isProblem);
  const category = categoryOf(upgrade, Boolean(problem));
  const labels = Object.entries(cluster?.labels ?? {}).map(([name, value]) => `${name}=${value}`);
  const waits = upgrade.blockers.map((wait) => `${wait.reason} ${wait.message}`);
  const { cluster: name, target, wave, phase, running } = upgrade;
  const remarks = [upgrade.incident ? "incident" : "", upgrade.excused ? "excused" : ""];
  const text = [name, target, wave, phase, running, rollout.name, ...labels, ...waits, ...remarks]
    .join(" ")
    .toLowerCase();
  return { key: `${rollout.name} ${name} ${target}`, rollout, upgrade, category, mainWait: problem ?? upgrade, text };
}

/** @type {(status: Status) => Fleet} */
export function buildFleet(status) {
  const clusters = new Map(status.clusters.map((cluster) => [cluster.name, cluster]));
  const items = status.rollouts.flatMap((rollout) =>
    rollout.upgrades.map((upgrade) => itemOf(rollout, upgrade, clusters.get(upgrade.cluster))),
  );
  items.sort((a, b) => CATEGORY_ORDER.indexOf(a.category) - CATEGORY_ORDER.indexOf(b.category));
  return { status, items, clusters };
}

/**
 * Every word of the query must match. A `label=value` must match in full, so that `env=prod` leaves out `env=prod-eu`.
 * @type {(query: string) => (text: string) => boolean}
 */
export function matcher(query) {
  const words = query.toLowerCase().split(/\s+/);
  const wanted = words.map((word) => (/.=./.test(word) ? ` ${word} ` : word));
  return (text) => wanted.every((word) => `${text} `.includes(word));
}

/** @type {<T>(items: T[], keyOf: (item: T) => string) => Map<string, T[]>} */
export function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (groups.has(key)) groups.get(key).push(item);
    else groups.set(key, [item]);
  }
  return groups;
}

/**
 * Who has approved a wave, and who still can. Empty if there is nothing to say.
 * @param {Wave} wave
 */
export function approvalsText({ approvals, approvalsMissing, approverGroups }) {
  const people = approvalsMissing === 1 ? "person" : "people";
  const groups = approverGroups ? ` in the group ${approverGroups.join(" or ")}` : "";
  return [
    approvals && `Approved by ${approvals.map((approval) => approval.by).join(", ")}.`,
    approvalsMissing && `Needs ${approvalsMissing}${approvals ? " more" : ""} signed-in ${people}${groups}.`,
  ]
    .filter(Boolean)
    .join(" ");
}

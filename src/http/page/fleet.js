// What a status means: how each upgrade stands, and which ones a search finds.

/** @import { Cluster, Rollout, Status, Upgrade, Wait, Wave } from "./types.js" */
/**
 * @typedef {keyof typeof STANDINGS} Standing
 * @typedef {{key: string, rollout: Rollout, upgrade: Upgrade, standing: Standing, why: Wait, text: string}} Item
 * @typedef {{status: Status, items: Item[], clusters: Map<string, Cluster>}} Fleet
 */

/** How upgrades stand, as marks that can be told apart at a glance. The worst comes first. */
export const STANDINGS = {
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
export const ORDER = /** @type {Standing[]} */ (Object.keys(STANDINGS));

/** @type {Record<string, Standing>} */
const OF_PHASE = {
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

/** The reasons that are part of a rollout going to plan. Any other, even one unknown here, is trouble. */
const ORDINARY = new Set(
  `NotBefore OutsideWindow Frozen WaitingForWave WaitingForRollout WaitingForRecovery WaitingForApproval WaitingForSlot
  ClusterBusy Paused Halted Stopping NoCanary Soaking Deferred InProgress Stabilizing AheadOfTarget NotFrom NoMatch
  Skipped Recalled Aborted Superseded Removed FleetFileStale UpgradedUnhealthy CheckRunning GuardRemoved`.split(/\s+/),
);

/** @param {Wait} wait */
export const isTrouble = (wait) => !ORDINARY.has(wait.reason);

/** @param {Upgrade} upgrade */
export const isRollbackWaiting = ({ phase, progress }) => phase === "RollingBack" && !progress;

/**
 * It is well on the version, but missed its deadline on the way there.
 * @param {Upgrade} upgrade
 */
export const isLate = ({ phase, countsAsFailure }) => phase === "Upgraded" && countsAsFailure;

/** @param {Item} item */
export function needsAttention({ standing, upgrade, why }) {
  // A rollback that a person asked for is no news to them, unless it may wait for days.
  const mayWaitLong = upgrade.blockers.some((it) => ["OutsideWindow", "Frozen", "Paused"].includes(it.reason));
  if (standing === "unreverted" && mayWaitLong) return true;
  if (["unreverted", "reverting", "back"].includes(standing)) return isTrouble(why);
  return ["failed", "unhealthy", "stuck"].includes(standing);
}

/** @param {Cluster} cluster */
export const isUnreachable = (cluster) => !cluster.reachable && cluster.message !== "not probed yet";

/** @param {Rollout} rollout */
export const isUnderWay = (rollout) => ["Progressing", "Paused", "Halted"].includes(rollout.phase);

/**
 * What only an approval will end, if the wave waits for that now.
 * @type {(rollout: Rollout, wave: Wave) => Wait | undefined}
 */
export function approvalDue(rollout, wave) {
  if (!isUnderWay(rollout)) return undefined;
  if (wave.phase === "WaitingForApproval" || wave.reason === "NoCanary") return wave;
  return rollout.upgrades.find((it) => it.wave === wave.name && it.reason === "NoCanary");
}

/** @type {(upgrade: Upgrade, hasTrouble: boolean) => Standing} */
function standingOf(upgrade, hasTrouble) {
  if (upgrade.incident) return "unhealthy";
  if (isRollbackWaiting(upgrade)) return "unreverted";
  const plain = OF_PHASE[upgrade.phase] ?? "waiting";
  return hasTrouble && ["moving", "waiting", "done"].includes(plain) ? "stuck" : plain;
}

/** @type {(rollout: Rollout, upgrade: Upgrade, cluster: Cluster | undefined) => Item} */
function itemOf(rollout, upgrade, cluster) {
  const trouble = upgrade.blockers.find(isTrouble);
  const standing = standingOf(upgrade, Boolean(trouble));
  const labels = Object.entries(cluster?.labels ?? {}).map(([name, value]) => `${name}=${value}`);
  const waits = upgrade.blockers.map((it) => `${it.reason} ${it.message}`);
  const { cluster: name, target, wave, phase, running } = upgrade;
  const remarks = [upgrade.incident ? "incident" : "", upgrade.excused ? "excused" : ""];
  const text = [name, target, wave, phase, running, rollout.name, ...labels, ...waits, ...remarks]
    .join(" ")
    .toLowerCase();
  return { key: `${rollout.name} ${name} ${target}`, rollout, upgrade, standing, why: trouble ?? upgrade, text };
}

/** @type {(status: Status) => Fleet} */
export function fleetOf(status) {
  const clusters = new Map(status.clusters.map((it) => [it.name, it]));
  const items = status.rollouts.flatMap((rollout) =>
    rollout.upgrades.map((upgrade) => itemOf(rollout, upgrade, clusters.get(upgrade.cluster))),
  );
  items.sort((a, b) => ORDER.indexOf(a.standing) - ORDER.indexOf(b.standing));
  return { status, items, clusters };
}

/**
 * Every word must be found. A `label=value` must be found whole, so that `env=prod` leaves out `env=prod-eu`.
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

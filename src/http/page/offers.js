// Which commands fit an upgrade or a run. The daemon has the last word, and says why if it refuses one.

import { isLate, isRollbackWaiting } from "./fleet.js";
import { steer } from "./steer.js";

/** @import { Props, View } from "./dom.js" */
/** @import { Rollout, Upgrade, Wait } from "./types.js" */

const FAILED = ["Failed", "RolledBack", "RollbackFailed"];

/** @param {Upgrade} upgrade */
const hasNotStarted = ({ phase, progress }) => ["New", "Pending", "Deferred"].includes(phase) && !progress;

/** @param {Upgrade} upgrade */
export const canRetry = (upgrade) =>
  [...FAILED, "Skipped"].includes(upgrade.phase) ||
  isLate(upgrade) ||
  upgrade.excused ||
  upgrade.reason === "IdentityChanged";

/**
 * Only `retry --allow-unhealthy` starts it.
 * @param {Upgrade} upgrade
 */
export const canRepair = (upgrade) =>
  hasNotStarted(upgrade) &&
  !upgrade.incident &&
  upgrade.blockers.some((it) => ["Unhealthy", "RollbackFailed"].includes(it.reason));

/**
 * `skip` leaves such a target upgraded.
 * @param {Upgrade} upgrade
 */
export const canExcuse = ({ phase, blockers, excused }) =>
  ["Upgraded", "UpToDate"].includes(phase) && blockers.length > 0 && !excused;

/** @param {Upgrade} upgrade */
export function canSkip(upgrade) {
  const hasFailed = FAILED.includes(upgrade.phase) && upgrade.reason !== "WindowBreached";
  return hasNotStarted(upgrade) || isRollbackWaiting(upgrade) || hasFailed || isLate(upgrade) || canExcuse(upgrade);
}

/** @type {(rollout: Rollout, upgrade: Upgrade) => boolean} */
export function canRollBack(rollout, upgrade) {
  if (!rollout.reversible) return false;
  // Only what fleetup moves pod by pod can be stopped half-way.
  if (upgrade.progress) return upgrade.phase === "Upgrading" && upgrade.target.startsWith("statefulset/");
  if (isRollbackWaiting(upgrade)) return true;
  // With no move in this run, there may still be a version of an earlier one to go to.
  return upgrade.phase === "UpToDate" || (Boolean(upgrade.startedAt) && upgrade.phase !== "RolledBack");
}

/**
 * What lifts a run's halt in one step, if anything does.
 * @type {(rollout: Rollout) => View | false}
 */
export function liftHalt(rollout) {
  if (rollout.phase !== "Halted") return false;
  if (rollout.reason === "FailedBefore") {
    return steer({ verb: "retry", rollout, variant: "badVersion" }, { "data-test": "retry-version" });
  }
  const hasFailures = rollout.upgrades.some((it) => it.countsAsFailure);
  return (
    hasFailures && steer({ verb: "resume", rollout, variant: "acceptFailures" }, { "data-test": "accept-failures" })
  );
}

/** @type {(rollout: Rollout, wave: string, wait: Wait | undefined, props: Props) => View} */
export const approve = (rollout, wave, wait, props) =>
  steer({ verb: "approve", rollout, wave, variant: wait?.reason === "NoCanary" ? "withoutCanary" : undefined }, props);

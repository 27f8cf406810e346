// Which steering commands to offer for an upgrade or a run. The daemon decides in the end, and explains a refusal.

import { isLate, isRollbackWaiting } from "./fleet.js";
import { steerButton } from "./steer.js";

/** @import { Props, View } from "./dom.js" */
/** @import { Rollout, Upgrade, Wait } from "./types.js" */

const FAILED_PHASES = ["Failed", "RolledBack", "RollbackFailed"];

/** @param {Upgrade} upgrade */
const hasNotStarted = ({ phase, progress }) => ["New", "Pending", "Deferred"].includes(phase) && !progress;

/** @param {Upgrade} upgrade */
export const canRetry = (upgrade) =>
  [...FAILED_PHASES, "Skipped"].includes(upgrade.phase) ||
  isLate(upgrade) ||
  upgrade.excused ||
  upgrade.reason === "IdentityChanged";

/**
 * Whether the upgrade can start only with `retry --allow-unhealthy`.
 * @param {Upgrade} upgrade
 */
export const canRepair = (upgrade) =>
  hasNotStarted(upgrade) &&
  !upgrade.incident &&
  upgrade.blockers.some((wait) => ["Unhealthy", "RollbackFailed"].includes(wait.reason));

/**
 * Whether `skip` would excuse the target, which leaves the target upgraded.
 * @param {Upgrade} upgrade
 */
export const canExcuse = ({ phase, blockers, excused }) =>
  ["Upgraded", "UpToDate"].includes(phase) && blockers.length > 0 && !excused;

/** @param {Upgrade} upgrade */
export function canSkip(upgrade) {
  const hasFailed = FAILED_PHASES.includes(upgrade.phase) && upgrade.reason !== "WindowBreached";
  return hasNotStarted(upgrade) || isRollbackWaiting(upgrade) || hasFailed || isLate(upgrade) || canExcuse(upgrade);
}

/** @type {(rollout: Rollout, upgrade: Upgrade) => boolean} */
export function canRollBack(rollout, upgrade) {
  if (!rollout.reversible) return false;
  // Only a target that fleetup upgrades pod by pod can be stopped half-way.
  if (upgrade.progress) return upgrade.phase === "Upgrading" && upgrade.target.startsWith("statefulset/");
  if (isRollbackWaiting(upgrade)) return true;
  // Even if this run has not changed the target, an earlier run may have left a version to roll back to.
  return upgrade.phase === "UpToDate" || (Boolean(upgrade.startedAt) && upgrade.phase !== "RolledBack");
}

/**
 * The button that lifts a run's halt in one step, or false if there is none.
 * @type {(rollout: Rollout) => View | false}
 */
export function liftHaltButton(rollout) {
  if (rollout.phase !== "Halted") return false;
  if (rollout.reason === "FailedBefore") {
    return steerButton({ verb: "retry", rollout, variant: "badVersion" }, { "data-test": "retry-version" });
  }
  const hasFailures = rollout.upgrades.some((upgrade) => upgrade.countsAsFailure);
  return (
    hasFailures &&
    steerButton({ verb: "resume", rollout, variant: "acceptFailures" }, { "data-test": "accept-failures" })
  );
}

/** @type {(rollout: Rollout, wave: string, wait: Wait | undefined, props: Props) => View} */
export const approveButton = (rollout, wave, wait, props) =>
  steerButton(
    { verb: "approve", rollout, wave, variant: wait?.reason === "NoCanary" ? "withoutCanary" : undefined },
    props,
  );

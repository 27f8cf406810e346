// The list of problems at the top of the page, worst first. Filters do not apply to this list.

import { approveButton, liftHaltButton } from "./commands.js";
import { h } from "./dom.js";
import { approvalDue, approvalsText, CATEGORIES, groupBy, isUnreachable, needsAttention } from "./fleet.js";
import { count, number } from "./format.js";
import { navigate, redraw } from "./state.js";
import { steerButton } from "./steer.js";
import { badge, button, clusterLink, icon, timeElement, withCode } from "./widgets.js";

/** @import { Child, View } from "./dom.js" */
/** @import { Fleet, Item } from "./fleet.js" */
/** @import { Rollout, Wait } from "./types.js" */

const MAX_ROWS = 5;
const MAX_NAMES = 2;
let showsAll = false;

/** @type {(key: string, status: View, subject: Child, message: Child, action?: Child) => View} */
const row = (key, status, subject, message, action) =>
  h(
    "li",
    { key },
    status,
    h("div", { class: "subject" }, subject),
    h("p", { class: "message" }, message),
    h("div", {}, action),
  );

/** @type {(clusters: string[], showRest: () => void) => Child} */
function clusterNames(clusters, showRest) {
  const rest = clusters.length - MAX_NAMES;
  return [
    clusters.slice(0, MAX_NAMES).map(clusterLink),
    rest > 0 && button(`+${number(rest)} more`, showRest, { class: "link muted" }),
  ];
}

/** @param {Wait} wait */
const waitText = ({ reason, message }) => [reason && h("strong", {}, `${reason}: `), withCode(message), " "];

/**
 * Clusters with the same problem share a row, so that 500 of them do not hide the one cluster with another problem.
 * @param {[string, Item[]]} group
 */
function groupRow([key, items]) {
  const [{ rollout, upgrade, category, mainWait }] = items;
  const clusters = [...new Set(items.map((item) => item.upgrade.cluster))];
  const messagesDiffer = items.some((item) => item.mainWait.message !== mainWait.message);
  const isSingle = items.length === 1;
  // All blockers of a waiting rollback are shown, because the first may be the failure that caused the rollback.
  const reasons = category === "unreverted" ? upgrade.blockers : [mainWait];
  const hidesPhase = ["stuck", "unhealthy", "unreverted"].includes(category);
  return row(
    key,
    badge(hidesPhase ? CATEGORIES[category] : upgrade.phase, category),
    clusterNames(clusters, () => navigate({ tab: "fleet", rollout: rollout.name, show: category, q: mainWait.reason })),
    [messagesDiffer && `On ${upgrade.cluster}, `, reasons.map(waitText), upgrade.excused && h("em", {}, "Excused.")],
    h(
      "span",
      { class: "muted" },
      `${rollout.name} ${rollout.version}`,
      isSingle && upgrade.incident && [" · began ", timeElement(upgrade.incident.since)],
      isSingle && !upgrade.incident && upgrade.completedAt && [" · ", timeElement(upgrade.completedAt)],
    ),
  );
}

/** @param {Rollout} rollout */
const rolloutLink = ({ name, version }) =>
  button(`${name} ${version}`, () => navigate({ tab: "fleet", rollout: name, show: "", q: "" }), { class: "link" });

/** @param {Rollout} rollout */
const approvals = (rollout) =>
  rollout.waves.flatMap((wave) => {
    const wait = approvalDue(rollout, wave);
    if (!wait) return [];
    const action = approveButton(rollout, wave.name, wait, { class: "button primary" });
    const message =
      wait.reason === "NoCanary"
        ? withCode(wait.message)
        : `Wave ${wave.name} waits for approval. ${approvalsText(wave)}`.trim();
    return [
      row(`approve ${rollout.name} ${wave.name}`, badge("Approval", "held"), rolloutLink(rollout), message, action),
    ];
  });

/** @param {Fleet} fleet */
export function findProblems({ status, items }) {
  const stuck = items.filter(needsAttention);
  const listedClusters = new Set(stuck.map((item) => item.upgrade.cluster));
  const unreachable = status.clusters.filter((cluster) => isUnreachable(cluster) && !listedClusters.has(cluster.name));
  const halted = status.rollouts.filter((rollout) => rollout.phase === "Halted");
  return { stuck, unreachable, halted, clusters: listedClusters.size + unreachable.length };
}

/** @param {Fleet} fleet */
export function attention(fleet) {
  const { rollouts, clusters: all, paused } = fleet.status;
  const { stuck, unreachable, halted, clusters } = findProblems(fleet);
  const held = rollouts.filter((rollout) => rollout.reason === "UpgradedUnhealthy");
  const unguarded = rollouts.filter((rollout) => rollout.reason === "GuardRemoved");
  const groups = groupBy(
    stuck,
    (item) => `${item.rollout.name} ${item.category} ${item.mainWait.reason} ${item.upgrade.excused}`,
  );
  const problems = [
    ...halted.map((rollout) =>
      row(
        `halted ${rollout.name}`,
        badge("Halted"),
        rolloutLink(rollout),
        withCode(rollout.message),
        liftHaltButton(rollout),
      ),
    ),
    ...held.map((rollout) =>
      row(`held ${rollout.name}`, badge("Held", "unhealthy"), rolloutLink(rollout), waitText(rollout)),
    ),
    ...unguarded.map((rollout) =>
      row(
        `guard ${rollout.name}`,
        badge("Paused"),
        rolloutLink(rollout),
        waitText(rollout),
        steerButton({ verb: "resume", rollout }, {}),
      ),
    ),
    ...[...groups].map(groupRow),
  ];
  if (unreachable.length) {
    const subject = clusterNames(
      unreachable.map((cluster) => cluster.name),
      () => navigate({ tab: "fleet", rollout: "", show: "", q: "unreachable" }),
    );
    problems.push(row("unreachable", badge("Unreachable"), subject, unreachable[0].message));
  }
  const due = rollouts.flatMap(approvals);
  const moving = fleet.items.filter((item) => item.category === "moving").length;

  let category = "done";
  let headline = "Nothing is stuck";
  if (paused || rollouts.some((rollout) => rollout.phase === "Paused")) {
    category = "held";
    headline = "Paused, and nothing is stuck";
  }
  if (due.length) {
    category = "held";
    headline = `${count(due.length, "wave")} to approve`;
  }
  if (clusters) headline = `${count(clusters, "cluster")} ${clusters === 1 ? "needs" : "need"} attention`;
  else if (halted.length) headline = `${count(halted.length, "rollout")} halted`;
  else if (unguarded.length) headline = "A guard is gone from the fleet file";
  if (problems.length) category = halted.length || stuck.some((item) => item.category !== "stuck") ? "failed" : "stuck";

  const toggle = () => {
    showsAll = !showsAll;
    redraw();
  };
  const totals = `${count(all.length, "cluster")} · ${count(rollouts.length, "rollout")} · ${number(moving)} upgrading`;
  return h(
    "section",
    { class: `card attention ${category}`, "data-test": "attention" },
    h(
      "header",
      {},
      icon(category),
      h("h1", { "aria-live": "polite" }, headline),
      h("span", { class: "muted" }, totals),
    ),
    h("ul", {}, showsAll ? problems : problems.slice(0, MAX_ROWS), due),
    problems.length > MAX_ROWS &&
      button(showsAll ? "Show fewer" : `Show ${problems.length - MAX_ROWS} more`, toggle, { class: "link more" }),
  );
}

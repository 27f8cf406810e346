// The top of the page: what is stuck and why, worst first. No filter hides it.

import { h } from "./dom.js";
import { approvalDue, groupBy, isUnreachable, needsAttention, STANDINGS } from "./fleet.js";
import { count, number } from "./format.js";
import { approve, liftHalt } from "./offers.js";
import { badge, button, clusterLink, mark, prose, when } from "./parts.js";
import { go, redraw } from "./state.js";
import { steer } from "./steer.js";

/** @import { Child, View } from "./dom.js" */
/** @import { Fleet, Item } from "./fleet.js" */
/** @import { Rollout, Wait } from "./types.js" */

const ROWS = 5;
const NAMES = 2;
let showsAll = false;

/** @type {(key: string, standing: View, who: Child, why: Child, action?: Child) => View} */
const row = (key, standing, who, why, action) =>
  h("li", { key }, standing, h("div", { class: "who" }, who), h("p", { class: "why" }, why), h("div", {}, action));

/** @type {(clusters: string[], showRest: () => void) => Child} */
function names(clusters, showRest) {
  const rest = clusters.length - NAMES;
  return [
    clusters.slice(0, NAMES).map(clusterLink),
    rest > 0 && button(`+${number(rest)} more`, showRest, { class: "link muted" }),
  ];
}

/** @param {Wait} wait */
const said = ({ reason, message }) => [reason && h("strong", {}, `${reason}: `), prose(message), " "];

/**
 * Clusters with the same trouble share a row, so that 500 of them do not bury the one that differs.
 * @param {[string, Item[]]} group
 */
function troubled([key, items]) {
  const [{ rollout, upgrade, standing, why }] = items;
  const clusters = [...new Set(items.map((it) => it.upgrade.cluster))];
  const differ = items.some((it) => it.why.message !== why.message);
  const isOne = items.length === 1;
  // The first of a waiting rollback's reasons may be the failure that it answers.
  const reasons = standing === "unreverted" ? upgrade.blockers : [why];
  const hidesPhase = ["stuck", "unhealthy", "unreverted"].includes(standing);
  return row(
    key,
    badge(hidesPhase ? STANDINGS[standing] : upgrade.phase, standing),
    names(clusters, () => go({ tab: "fleet", rollout: rollout.name, show: standing, q: why.reason })),
    [differ && `On ${upgrade.cluster}, `, reasons.map(said), upgrade.excused && h("em", {}, "Excused.")],
    h(
      "span",
      { class: "muted" },
      `${rollout.name} ${rollout.version}`,
      isOne && upgrade.incident && [" · began ", when(upgrade.incident.since)],
      isOne && !upgrade.incident && upgrade.completedAt && [" · ", when(upgrade.completedAt)],
    ),
  );
}

/** @param {Rollout} rollout */
const rolloutLink = ({ name, version }) =>
  button(`${name} ${version}`, () => go({ tab: "fleet", rollout: name, show: "", q: "" }), { class: "link" });

/** @param {Rollout} rollout */
const approvals = (rollout) =>
  rollout.waves.flatMap((wave) => {
    const wait = approvalDue(rollout, wave);
    if (!wait) return [];
    const action = approve(rollout, wave.name, wait, { class: "button primary" });
    const why = wait.reason === "NoCanary" ? prose(wait.message) : `Wave ${wave.name} waits for a person's approval.`;
    return [row(`approve ${rollout.name} ${wave.name}`, badge("Approval", "held"), rolloutLink(rollout), why, action)];
  });

/** @param {Fleet} fleet */
export function troubles({ status, items }) {
  const stuck = items.filter(needsAttention);
  const named = new Set(stuck.map((it) => it.upgrade.cluster));
  const silent = status.clusters.filter((it) => isUnreachable(it) && !named.has(it.name));
  const halted = status.rollouts.filter((it) => it.phase === "Halted");
  return { stuck, silent, halted, clusters: named.size + silent.length };
}

/** @param {Fleet} fleet */
export function attention(fleet) {
  const { rollouts, clusters: all, paused } = fleet.status;
  const { stuck, silent, halted, clusters } = troubles(fleet);
  const held = rollouts.filter((it) => it.reason === "UpgradedUnhealthy");
  const unguarded = rollouts.filter((it) => it.reason === "GuardRemoved");
  const groups = groupBy(stuck, (it) => `${it.rollout.name} ${it.standing} ${it.why.reason} ${it.upgrade.excused}`);
  const problems = [
    ...halted.map((it) => row(`halted ${it.name}`, badge("Halted"), rolloutLink(it), prose(it.message), liftHalt(it))),
    ...held.map((it) => row(`held ${it.name}`, badge("Held", "unhealthy"), rolloutLink(it), said(it))),
    ...unguarded.map((it) =>
      row(`guard ${it.name}`, badge("Paused"), rolloutLink(it), said(it), steer({ verb: "resume", rollout: it }, {})),
    ),
    ...[...groups].map(troubled),
  ];
  if (silent.length) {
    const who = names(
      silent.map((it) => it.name),
      () => go({ tab: "fleet", rollout: "", show: "", q: "unreachable" }),
    );
    problems.push(row("silent", badge("Unreachable"), who, silent[0].message));
  }
  const due = rollouts.flatMap(approvals);
  const moving = fleet.items.filter((it) => it.standing === "moving").length;

  let [standing, headline] = ["done", "Nothing is stuck"];
  if (paused || rollouts.some((it) => it.phase === "Paused"))
    [standing, headline] = ["held", "Paused, and nothing is stuck"];
  if (due.length) [standing, headline] = ["held", `${count(due.length, "wave")} to approve`];
  if (clusters) headline = `${count(clusters, "cluster")} ${clusters === 1 ? "needs" : "need"} attention`;
  else if (halted.length) headline = `${count(halted.length, "rollout")} halted`;
  else if (unguarded.length) headline = "A guard is gone from the fleet file";
  if (problems.length) standing = halted.length || stuck.some((it) => it.standing !== "stuck") ? "failed" : "stuck";

  const toggle = () => {
    showsAll = !showsAll;
    redraw();
  };
  const totals = `${count(all.length, "cluster")} · ${count(rollouts.length, "rollout")} · ${number(moving)} upgrading`;
  return h(
    "section",
    { class: `card attention ${standing}`, "data-test": "attention" },
    h(
      "header",
      {},
      mark(standing),
      h("h1", { "aria-live": "polite" }, headline),
      h("span", { class: "muted" }, totals),
    ),
    h("ul", {}, showsAll ? problems : problems.slice(0, ROWS), due),
    problems.length > ROWS &&
      button(showsAll ? "Show fewer" : `Show ${problems.length - ROWS} more`, toggle, { class: "link more" }),
  );
}

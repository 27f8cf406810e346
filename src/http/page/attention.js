// The top of the page: what is stuck and why, worst first. No filter hides it.

import { h } from "./dom.js";
import { approvalDue, groupBy, isUnreachable, needsAttention } from "./fleet.js";
import { count, number } from "./format.js";
import { badge, button, clusterLink, mark, prose, when } from "./parts.js";
import { go, redraw } from "./state.js";
import { steer } from "./steer.js";

/** @import { Child, View } from "./dom.js" */
/** @import { Fleet, Item } from "./fleet.js" */
/** @import { Rollout } from "./types.js" */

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

/**
 * Clusters with the same trouble share a row, so that 500 of them do not bury the one that differs.
 * @param {[string, Item[]]} group
 */
function troubled([key, items]) {
  const [{ rollout, upgrade, standing, why }] = items;
  const clusters = [...new Set(items.map((it) => it.upgrade.cluster))];
  const differ = items.some((it) => it.why.message !== why.message);
  const isOne = items.length === 1;
  return row(
    key,
    badge(standing === "stuck" ? "Stuck" : upgrade.phase, standing),
    names(clusters, () => go({ tab: "fleet", rollout: rollout.name, show: standing, q: why.reason })),
    [why.reason && h("strong", {}, `${why.reason}: `), differ && `on ${upgrade.cluster}, `, prose(why.message)],
    h(
      "span",
      { class: "muted" },
      `${rollout.name} ${rollout.version}`,
      isOne && upgrade.completedAt && [" · ", when(upgrade.completedAt)],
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
    const action = steer({ verb: "approve", rollout, wave: wave.name }, { class: "button primary" });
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
  const problems = [
    ...halted.map((it) => row(`halted ${it.name}`, badge("Halted"), rolloutLink(it), prose(it.message))),
    ...[...groupBy(stuck, (it) => `${it.rollout.name} ${it.standing} ${it.why.reason}`)].map(troubled),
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

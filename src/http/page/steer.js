// The steering buttons and their dialog, which explains a command's effect and asks for confirmation.

import { ApiError, errorMessage, isUnauthorized, post, token } from "./api.js";
import { byId, h, patch, readForm } from "./dom.js";
import { requestRefresh } from "./live.js";
import { state } from "./state.js";
import { button, withCode } from "./widgets.js";

/** @import { Props, View } from "./dom.js" */
/** @import { Rollout, Upgrade } from "./types.js" */
/**
 * A command without a rollout applies to the whole fleet.
 * @typedef {object} Command
 * @property {keyof typeof VERBS} verb
 * @property {keyof typeof VARIANTS} [variant]
 * @property {Rollout} [rollout]
 * @property {string} [wave]
 * @property {Upgrade} [upgrade]
 */

/** The label of each verb, and a description of its effect. */
const VERBS = {
  pause: [
    "Pause",
    "No more upgrades start, and running upgrades stop before their next pod. Automatic rollbacks still run.",
  ],
  resume: [
    "Resume",
    "Upgrades continue, within their windows and limits. This lifts neither a halt nor `paused: true` in the fleet file.",
  ],
  approve: ["Approve", "The wave may go ahead, within its windows and limits."],
  abort: [
    "Abort",
    "A StatefulSet stops before its next pod, any other running upgrade is followed to its end, and pending upgrades are cancelled. Only a new version starts a new run.",
  ],
  retry: [
    "Retry",
    "Makes a new attempt at upgrades that failed, were rolled back or were skipped. An excused target counts for its wave again.",
  ],
  skip: [
    "Skip",
    "Skips upgrades that have not started or have failed, and the run then ends as incomplete. An upgraded target that is unhealthy or unreachable is excused.",
  ],
  rollback: [
    "Roll back",
    "Rolls the targets that this run has changed back to their previous version. Each rollback waits for a slot. A healthy target also waits for its window and for any freeze to end.",
  ],
};
/** The label and the description of commands whose flags change what their verb does. */
const VARIANTS = {
  withoutCanary: [
    "Approve without canary",
    "The wave may go ahead, although no earlier cluster has proven this version.",
  ],
  acceptFailures: [
    "Accept failures",
    "The failures so far no longer count against `maxFailures`, so the version goes on to more clusters. It also lifts a pause.",
  ],
  badVersion: [
    "Retry version",
    "This version was halted, rolled back or left unhealthy in an earlier run. It starts again from the first wave.",
  ],
  excuse: [
    "Excuse",
    "The target stays upgraded. Its health no longer holds up the run or the soak, and it is never marked as failed.",
  ],
  now: ["Roll back now", "The rollback ignores windows and freezes, and waits only for a slot."],
};
const FLEET_EFFECTS = {
  pause: "The kill switch: no more upgrades start in any rollout, and automatic rollbacks are held too.",
  resume: "Lifts the kill switch. A rollout that was paused separately stays paused.",
};
const DANGEROUS_VERBS = ["abort", "rollback", "skip"];

/** @param {Command} command */
const textsOf = ({ verb, variant }) => (variant ? VARIANTS[variant] : VERBS[verb]);

const dialog = /** @type {HTMLDialogElement} */ (byId("dialog"));
let toastTimer = 0;

/** @type {(command: Command, props?: Props, label?: string) => View} */
export const steerButton = (command, props = {}, label = textsOf(command)[0]) =>
  button(label, () => openDialog(command), {
    "aria-haspopup": "dialog",
    "aria-label": title(command),
    ...props,
  });

/** @param {Command} command */
function title(command) {
  const { rollout, wave, upgrade, variant } = command;
  const name = rollout?.name ?? "all rollouts";
  return `${textsOf(command)[0]}${variant ? ":" : ""} ${wave ? `wave ${wave} of ` : ""}${name}${upgrade ? ` on ${upgrade.cluster}` : ""}`;
}

/** @param {Command} command */
const coversAll = ({ verb, wave, upgrade }) => ["retry", "skip", "rollback"].includes(verb) && !wave && !upgrade;

/**
 * The command keeps the version that was on the screen, so the daemon refuses it if a new run has begun since.
 * @type {(command: Command, field: (name: string) => string, bearer: string) => Promise<{message: string}>}
 */
function send(command, field, bearer) {
  const { verb, variant, rollout, wave, upgrade } = command;
  const flags = {
    reason: field("reason") || undefined,
    version: rollout?.version,
    wave,
    cluster: upgrade?.cluster,
    target: upgrade?.target,
    allClusters: coversAll(command),
    allowUnhealthy: Boolean(field("allowUnhealthy")),
    acceptFailures: variant === "acceptFailures",
    withoutCanary: variant === "withoutCanary",
    now: variant === "now" || Boolean(field("now")),
    to: field("to") || undefined,
  };
  return post(rollout ? `rollouts/${encodeURIComponent(rollout.name)}/${verb}` : verb, flags, bearer);
}

/** @param {Command} command */
function openDialog(command) {
  const isSignedIn = Boolean(state.signInUrl) && !token.get();
  const form = {
    needsToken: !isSignedIn && (!token.get() || state.identity?.role === "viewer"),
    busy: false,
    error: "",
  };
  const isOpen = () => dialog.open && dialog.firstChild === element;
  const draw = () => patch(dialog, [view(command, form, confirm)]);

  /** @param {Event} event */
  async function confirm(event) {
    const field = readForm(event);
    if (form.busy) return;
    const bearer = form.needsToken ? field("token") : token.get();
    Object.assign(form, { busy: true, error: "" });
    draw();
    try {
      const { message } = await send(command, field, bearer);
      if (bearer !== token.get()) state.identity = null;
      token.set(bearer);
      if (isOpen()) dialog.close();
      toast(message);
    } catch (error) {
      form.needsToken ||= isUnauthorized(error) || (!isSignedIn && error instanceof ApiError && error.status === 403);
      const caveat = error instanceof ApiError ? "" : " The command may have been stored anyway.";
      Object.assign(form, { busy: false, error: errorMessage(error) + caveat });
      if (isOpen()) draw();
      else toast(`${title(command)}: ${form.error}`);
    }
    requestRefresh();
  }

  dialog.replaceChildren();
  draw();
  const element = dialog.firstChild;
  // A typed token must not stay in the document.
  dialog.onclose = () => dialog.open || dialog.replaceChildren();
  dialog.showModal();
}

/** @type {(name: string, label: string) => View} */
const checkbox = (name, label) =>
  h("label", { class: "check" }, h("input", { type: "checkbox", name, "data-test": name }), label);

/** @param {Command} command */
function options({ verb, variant }) {
  const to = h("input", { name: "to", autocomplete: "off", "data-test": "to" });
  return [
    verb === "retry" &&
      !variant &&
      checkbox("allowUnhealthy", "Start even if the target is unhealthy, and delete unready pods first"),
    verb === "rollback" && h("label", {}, "To another version that the target ran before (optional)", to),
    verb === "rollback" && !variant && checkbox("now", "Now: healthy targets also ignore windows and freezes"),
  ];
}

/** @type {(command: Command, form: {needsToken: boolean, busy: boolean, error: string}, onsubmit: unknown) => View} */
function view(command, { needsToken, busy, error }, onsubmit) {
  const { verb, variant, rollout, upgrade } = command;
  const [label, effect] = textsOf(command);
  const scope = upgrade?.target ?? (coversAll(command) && "every cluster that the command applies to");
  const tokenInput = { name: "token", type: "password", required: true, autocomplete: "off", "data-test": "token" };
  const kind = variant || DANGEROUS_VERBS.includes(verb) || (verb === "pause" && !rollout) ? "danger" : "primary";
  return h(
    "form",
    { class: "form", onsubmit },
    h("h2", { id: "dialog-title" }, `${title(command)}?`),
    rollout && h("p", { class: "muted" }, `Version ${rollout.version} · run ${rollout.run}`, scope && ` · ${scope}`),
    h("p", {}, withCode(rollout ? effect : Reflect.get(FLEET_EFFECTS, verb))),
    needsToken && h("label", {}, "An operator's token", h("input", tokenInput)),
    h(
      "label",
      {},
      "Reason, for the history (optional)",
      h("input", { name: "reason", autocomplete: "off", "data-test": "reason" }),
    ),
    options(command),
    error && h("p", { class: "error", role: "alert", "data-test": "error" }, withCode(error)),
    h(
      "div",
      { class: "actions" },
      button("Cancel", () => dialog.close(), { "data-test": "cancel" }),
      h("button", { class: `button ${kind}`, "aria-disabled": String(busy), "data-test": "confirm" }, label),
    ),
  );
}

/** @param {string} message */
function toast(message) {
  patch(byId("toast"), [h("p", {}, withCode(message))]);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => patch(byId("toast"), []), 8000);
}

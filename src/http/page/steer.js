// The steering verbs. Each says what it will do, and asks before it does it.

import { explain, isUnauthorized, post, Refusal, token } from "./api.js";
import { byId, h, patch, submitted } from "./dom.js";
import { cue } from "./live.js";
import { button, prose } from "./parts.js";
import { state } from "./state.js";

/** @import { Props, View } from "./dom.js" */
/** @import { Rollout, Upgrade } from "./types.js" */
/**
 * With no rollout it is for the whole fleet.
 * @typedef {object} Command
 * @property {keyof typeof VERBS} verb
 * @property {keyof typeof VARIANTS} [variant]
 * @property {Rollout} [rollout]
 * @property {string} [wave]
 * @property {Upgrade} [upgrade]
 */

const VERBS = {
  pause: ["Pause", "Nothing more starts, and upgrades stop before their next pod. A fault is still rolled back."],
  resume: [
    "Resume",
    "Upgrades go on, within their windows and limits. It lifts neither a halt nor `paused: true` in the file.",
  ],
  approve: ["Approve", "The wave may go ahead, within its windows and limits."],
  abort: [
    "Abort",
    "A StatefulSet stops before its next pod, anything else that moves is followed to its end, and the rest is cancelled. Only a new version starts again.",
  ],
  retry: [
    "Retry",
    "Makes a new attempt at what has failed, was rolled back or was skipped. An excused target counts again.",
  ],
  skip: [
    "Skip",
    "Leaves out what has not started or has failed, and the run then ends as incomplete. An upgraded target that is unhealthy or out of reach is excused.",
  ],
  rollback: [
    "Roll back",
    "Takes what this run has moved back to the version that it had. Each waits for a slot, and one that is healthy for its window and any freeze too.",
  ],
};
/** Commands that need other words than their verb has. */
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
    "This version was halted or rolled back in an earlier run. It starts again from the first wave.",
  ],
  excuse: ["Excuse", "It stays upgraded. Its health no longer holds the run or the soak, and it is never failed."],
  now: ["Roll back now", "The rollback waits for no window or freeze any more, only for a slot."],
};
const FOR_THE_FLEET = {
  pause: "The kill switch: nothing more starts in any rollout, and automatic rollbacks are held too.",
  resume: "Lifts the kill switch. A rollout that was paused by itself stays paused.",
};
const GRAVE = ["abort", "rollback", "skip"];

/** @param {Command} command */
const wording = ({ verb, variant }) => (variant ? VARIANTS[variant] : VERBS[verb]);

const dialog = /** @type {HTMLDialogElement} */ (byId("dialog"));
let toastTimer = 0;

/** @type {(command: Command, props?: Props, label?: string) => View} */
export const steer = (command, props = {}, label = wording(command)[0]) =>
  button(label, () => ask(command), {
    "aria-haspopup": "dialog",
    "aria-label": title(command),
    ...props,
  });

/** @param {Command} command */
function title(command) {
  const { rollout, wave, upgrade, variant } = command;
  const name = rollout?.name ?? "all rollouts";
  return `${wording(command)[0]}${variant ? ":" : ""} ${wave ? `wave ${wave} of ` : ""}${name}${upgrade ? ` on ${upgrade.cluster}` : ""}`;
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
function ask(command) {
  const form = { needsToken: !token.get() || state.identity?.role === "viewer", busy: false, error: "" };
  const isOpen = () => dialog.open && dialog.firstChild === element;
  const draw = () => patch(dialog, [view(command, form, confirm)]);

  /** @param {Event} event */
  async function confirm(event) {
    const field = submitted(event);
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
      form.needsToken ||= isUnauthorized(error) || (error instanceof Refusal && error.status === 403);
      const doubt = error instanceof Refusal ? "" : " The command may have been stored all the same.";
      Object.assign(form, { busy: false, error: explain(error) + doubt });
      if (isOpen()) draw();
      else toast(`${title(command)}: ${form.error}`);
    }
    cue();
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
      checkbox("allowUnhealthy", "Start even if it is unhealthy, and delete unready pods first"),
    verb === "rollback" && h("label", {}, "To another version that it ran before (optional)", to),
    verb === "rollback" && !variant && checkbox("now", "Now: healthy targets wait for no window or freeze either"),
  ];
}

/** @type {(command: Command, form: {needsToken: boolean, busy: boolean, error: string}, onsubmit: unknown) => View} */
function view(command, { needsToken, busy, error }, onsubmit) {
  const { verb, variant, rollout, upgrade } = command;
  const [label, effect] = wording(command);
  const scope = upgrade?.target ?? (coversAll(command) && "every cluster that it fits");
  const secret = { name: "token", type: "password", required: true, autocomplete: "off", "data-test": "token" };
  const kind = variant || GRAVE.includes(verb) || (verb === "pause" && !rollout) ? "danger" : "primary";
  return h(
    "form",
    { class: "form", onsubmit },
    h("h2", { id: "dialog-title" }, `${title(command)}?`),
    rollout && h("p", { class: "muted" }, `Version ${rollout.version} · run ${rollout.run}`, scope && ` · ${scope}`),
    h("p", {}, prose(rollout ? effect : Reflect.get(FOR_THE_FLEET, verb))),
    needsToken && h("label", {}, "An operator's token", h("input", secret)),
    h(
      "label",
      {},
      "Reason, for the history (optional)",
      h("input", { name: "reason", autocomplete: "off", "data-test": "reason" }),
    ),
    options(command),
    error && h("p", { class: "error", role: "alert", "data-test": "error" }, prose(error)),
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
  patch(byId("toast"), [h("p", {}, prose(message))]);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => patch(byId("toast"), []), 8000);
}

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
 * @typedef {{verb: keyof typeof VERBS, rollout?: Rollout, wave?: string, upgrade?: Upgrade}} Command
 */

const VERBS = {
  pause: ["Pause", "Nothing more starts, and upgrades stop before their next pod. A fault is still rolled back."],
  resume: ["Resume", "Upgrades go on, within their windows and limits. It does not lift `paused: true` in the file."],
  approve: ["Approve", "The wave may go ahead, within its windows and limits."],
  abort: [
    "Abort",
    "What is moving is followed to its end, and the rest is cancelled. Only a new version starts again.",
  ],
  retry: ["Retry", "Makes a new attempt at what has failed, was rolled back or was skipped."],
  skip: ["Skip", "Leaves out what has not started. The run then ends as incomplete."],
  rollback: ["Roll back", "Takes what this run has moved back to the version that it had."],
};
const FOR_THE_FLEET = {
  pause: "The kill switch: nothing more starts in any rollout, and automatic rollbacks are held too.",
  resume: "Lifts the kill switch. A rollout that was paused by itself stays paused.",
};
const GRAVE = ["abort", "rollback", "skip"];

const dialog = /** @type {HTMLDialogElement} */ (byId("dialog"));
let toastTimer = 0;

/** @type {(command: Command, props?: Props, label?: string) => View} */
export const steer = (command, props = {}, label = VERBS[command.verb][0]) =>
  button(label, () => ask(command), {
    "aria-haspopup": "dialog",
    "aria-label": title(command),
    ...props,
  });

/** @param {Command} command */
function title({ verb, rollout, wave, upgrade }) {
  const name = rollout?.name ?? "all rollouts";
  return `${VERBS[verb][0]} ${wave ? `wave ${wave} of ` : ""}${name}${upgrade ? ` on ${upgrade.cluster}` : ""}`;
}

/** @param {Command} command */
const coversAll = ({ verb, wave, upgrade }) => ["retry", "skip", "rollback"].includes(verb) && !wave && !upgrade;

/**
 * The command keeps the version that was on the screen, so the daemon refuses it if a new run has begun since.
 * @type {(command: Command, field: (name: string) => string, bearer: string) => Promise<{message: string}>}
 */
function send(command, field, bearer) {
  const { verb, rollout, wave, upgrade } = command;
  const flags = {
    reason: field("reason") || undefined,
    version: rollout?.version,
    wave,
    cluster: upgrade?.cluster,
    target: upgrade?.target,
    allClusters: coversAll(command),
    allowUnhealthy: Boolean(field("allowUnhealthy")),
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

/** @type {(command: Command, form: {needsToken: boolean, busy: boolean, error: string}, onsubmit: unknown) => View} */
function view(command, { needsToken, busy, error }, onsubmit) {
  const { verb, rollout, upgrade } = command;
  const scope = upgrade?.target ?? (coversAll(command) && "every cluster that it fits");
  const secret = { name: "token", type: "password", required: true, autocomplete: "off", "data-test": "token" };
  const kind = GRAVE.includes(verb) || (verb === "pause" && !rollout) ? "danger" : "primary";
  return h(
    "form",
    { class: "form", onsubmit },
    h("h2", { id: "dialog-title" }, `${title(command)}?`),
    rollout && h("p", { class: "muted" }, `Version ${rollout.version} · run ${rollout.run}`, scope && ` · ${scope}`),
    h("p", {}, prose(rollout ? VERBS[verb][1] : Reflect.get(FOR_THE_FLEET, verb))),
    needsToken && h("label", {}, "An operator's token", h("input", secret)),
    h(
      "label",
      {},
      "Reason, for the history (optional)",
      h("input", { name: "reason", autocomplete: "off", "data-test": "reason" }),
    ),
    verb === "retry" &&
      h(
        "label",
        { class: "check" },
        h("input", { type: "checkbox", name: "allowUnhealthy" }),
        "Start even if it is unhealthy, and delete unready pods first",
      ),
    error && h("p", { class: "error", role: "alert", "data-test": "error" }, prose(error)),
    h(
      "div",
      { class: "actions" },
      button("Cancel", () => dialog.close(), { "data-test": "cancel" }),
      h("button", { class: `button ${kind}`, "aria-disabled": String(busy), "data-test": "confirm" }, VERBS[verb][0]),
    ),
  );
}

/** @param {string} message */
function toast(message) {
  patch(byId("toast"), [h("p", {}, prose(message))]);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => patch(byId("toast"), []), 8000);
}

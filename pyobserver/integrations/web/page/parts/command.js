// A form that stops a run or answers a waiting call, in the name of whoever fills it in.

import { post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { whileShown } from "../lib/resources.js";
import { drawNow, redraw } from "../lib/screen.js";
import { failure } from "./notices.js";

const NAME = "pyobserver name";

// The state of one form: whether it `isBusy`, its `error`, and what it has `done`.
export const commandState = (id) => whileShown(`command ${id}`, () => ({}));

// All forms share one name.
function keepName({ target }) {
  localStorage.setItem(NAME, target.value);
  drawNow();
}

async function send(state, form, target, { path, done }) {
  if (state.isBusy) return;
  const { by, reason } = Object.fromEntries(new FormData(form));
  Object.assign(state, { isBusy: true, error: null });
  try {
    await post(path, { ...target, ...(by && { by }), reason });
    state.done = done;
  } catch (error) {
    state.error = error;
  }
  state.isBusy = false;
  redraw();
}

// Each action is {label, kind, path, done}. None is the default, so Enter in a field sends nothing.
export function commandForm(state, target, actions) {
  const button = (action) => h("button", {
    type: "button", class: action.kind, onclick: (event) => send(state, event.target.form, target, action),
  }, action.label);
  return h("form.command", { onsubmit: () => false },
    h("label.field", h("span", "Your name"),
      h("input", { name: "by", value: localStorage.getItem(NAME), oninput: keepName, dir: "auto", autocomplete: "name" })),
    h("label.field.reason", h("span", "Reason"), h("input", { name: "reason", dir: "auto", autocomplete: "off" })),
    h("span.buttons", actions.map(button)),
    failure(state.error));
}

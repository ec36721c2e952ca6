// Asks for the token, in place of everything else, once the server has refused the page.

import { h } from "../lib/dom.js";
import { drawNow } from "../lib/screen.js";
import { server } from "../lib/server.js";
import { token } from "../lib/token.js";

function submit(event) {
  event.preventDefault();
  token.set(event.target.elements.token.value.trim());
  server.error = null;
  drawNow();
}

export const signIn = () =>
  h("form.sign-in.card", { onsubmit: submit },
    h("div", { role: "alert" }, h("h1", token.get() ? "The token is wrong" : "This server needs a token")),
    h("p.muted",
      "Enter the one that the server got as ", h("code", "--token"), " or ", h("code", "PYOBSERVER_TOKEN"), "."),
    h("label.field", h("span", "Token"),
      h("input", { name: "token", type: "password", required: true, autofocus: true, autocomplete: "off" })),
    h("button.primary", "Open"));

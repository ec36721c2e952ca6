// The chosen run: its heading, its tree, and the details of the chosen row.

import { address, go, linkTo, linkWith } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { count, counted, totalCost, zonedTime } from "../lib/format.js";
import { isOpen, setOpen } from "../lib/opened.js";
import { focusNext } from "../lib/screen.js";
import { server } from "../lib/server.js";
import { commandForm, commandState } from "../parts/command.js";
import { badge, facts, notice, waitingFor } from "../parts/notices.js";
import { inline } from "../parts/text.js";
import { took } from "../parts/took.js";
import { details } from "./details.js";
import { followButton } from "./following.js";
import { runResource, treeRows } from "./rows.js";
import { tree } from "./tree.js";

const STOP = { label: "Stop it now", kind: "danger", path: "api/cancel", done: "The run was told to stop." };

function close(key) {
  focusNext(`[data-run="${CSS.escape(key)}"]`);
  go(linkWith({ run: "", at: "" }));
}

function heading({ run, parent, family }) {
  const linkToRun = (other) => h("a", { href: linkWith({ run: other.key, at: "" }) }, inline(other.query || other.id));
  return facts({
    Began: zonedTime(run.began_at),
    Duration: took(run, run.outcome === "running"),
    "Tokens in": count(run.usage.input_tokens),
    "Tokens out": count(run.usage.output_tokens),
    Cost: [
      totalCost(run), run.unpriced_calls > 0 && h("small", ` (${counted(run.unpriced_calls, "unpriced call")})`),
    ],
    "Cost with sub-agents": family.sub_agents > 0
      && totalCost({ ...family, unpriced_calls: family.unpriced_calls || !family.is_whole }),
    "Stop reason": inline(run.stop_reason),
    Session: run.session_id
      && h("a", { href: linkTo("runs", { session: run.session_id, run: run.key }) }, inline(run.session_id)),
    "Sub-agent of": parent ? linkToRun(parent) : inline(run.parent_run_id),
    Id: h("code", inline(run.id)),
    Audit: run.calls > 0 && h("a", { href: linkTo("audit", { run_id: run.id }) }, counted(run.calls, "call")),
  });
}

function stopping(run, canStop) {
  const state = commandState(run.key);
  if (state.done) return h("p.notice.plain", { role: "status" }, state.done);
  return canStop && isOpen("stop") && commandForm(state, { key: run.key }, [STOP]);
}

function body(whole) {
  const rows = treeRows(whole, address.get("at"));
  const chosen = rows.find(({ id }) => id === address.get("at")) ?? rows[0];
  return h("div.run-body", tree(rows, chosen), details(chosen));
}

export function runPane(key) {
  const answer = runResource(key);
  const run = answer.data?.run;
  const canStop = server.status?.control && run?.outcome === "running";
  const toggleStop = () => setOpen("stop", !isOpen("stop"));
  const onkeydown = (event) => {
    if (event.key === "Escape" && !event.target.form) close(key);
  };
  return h("section.run.card", { key, tabindex: -1, "aria-label": "The chosen run", onkeydown },
    h("header.stack",
      h("div.title",
        h("h2.clip", { dir: "auto" }, run ? run.query || run.id : "Run"),
        run && badge(run.outcome),
        h("span.actions",
          canStop && h("button.danger", { "aria-expanded": isOpen("stop"), onclick: toggleStop }, "Stop run"),
          followButton(),
          h("button", { onclick: () => close(key) }, "Close"))),
      run && [
        heading(answer.data),
        stopping(run, canStop),
        !run.has_start && notice("warn", "The start of this run was not seen, so some of it may be missing."),
        run.text_let_go && notice("warn", "The server let go of this run's older turns and text, for want of memory. ",
          "A larger ", h("code", "--history"), " holds more."),
        run.late_events > 0 && notice("warn", `${counted(run.late_events, "event")} came after its end. `,
          "They are listed below the conversation, and are not in this run's figures."),
        run.missed > 0 && notice("warn", `${counted(run.missed, "event")} of its producer went missing while it ran.`),
      ]),
    run ? body(answer.data) : waitingFor(answer));
}

// Lays a run out as the visible rows of a tree: turns, calls, sub-agents and gaps.
//
// A row's id is its path, such as "s0/t3/c1": the second call in turn 3 of the first sub-agent.

import { isOpen, keepOpen } from "../lib/opened.js";
import { resource } from "../lib/resources.js";
import { itemsOf } from "../parts/more.js";

// Each open sub-agent costs a request, so only the first few open by themselves.
const OPEN_SUB_AGENTS = 8;

// Only the sub-agents and namesakes of an ended run can change, so it is renewed less often.
const restMs = (whole) => (whole?.run.ended_at ? 5000 : 0);

// A browser would take "." and ".." for steps of the path, and no key has a dot.
export const runResource = (key) => resource(`api/runs/${encodeURIComponent(key.replaceAll(".", "_"))}`, { restMs });

export const pathTo = (path, step) => (path ? `${path}/${step}` : step);
export const startOf = (item) => item.began_at ?? item.at;
const byTime = (a, b) => (startOf(a.item) ?? Infinity) - (startOf(b.item) ?? Infinity) || 0;

// The nodes of one Page. The node that offers the rest has the id of the first that it hides, so
// choosing it loads them, and so does an address that names a later one.
function nodesOf(page, kind, letter, path, { whole, chosenId }) {
  const prefix = pathTo(path, letter);
  const numberOf = (item, position) => (kind === "turn" ? item.index : position);
  const next = (items) => (items.length ? numberOf(items.at(-1), items.length - 1) + 1 : 0);
  const chosen = chosenId.startsWith(prefix) ? parseInt(chosenId.slice(prefix.length), 10) : -1;
  if (page.more && chosen >= next(page.items)) keepOpen(page.more);
  const { items, more } = itemsOf(page);
  return {
    nodes: items.map((item, position) => ({ id: prefix + numberOf(item, position), kind, item, whole })),
    rest: more ? [{ id: prefix + next(items), kind: "more", of: kind, item: page, whole }] : [],
  };
}

function childrenOfRun(path, context) {
  const { whole } = context;
  // The newest turns are those that matter in a run that goes on or has gone wrong.
  if (whole.turns.more && whole.run.outcome !== "success") keepOpen(whole.turns.more);
  const [turns, calls, agents, gaps] = [
    nodesOf(whole.turns, "turn", "t", path, context), nodesOf(whole.calls, "call", "c", path, context),
    nodesOf(whole.children, "run", "s", path, context), nodesOf(whole.gaps, "gap", "g", path, context),
  ];
  const outside = [...calls.nodes];
  for (const turn of turns.nodes) turn.guests = [];
  for (const node of [...agents.nodes, ...gaps.nodes]) {
    const turn = turns.nodes.find(({ item }) =>
      (node.kind === "gap" ? item.index === node.item.turn : isDuring(item, node.item.began_at)));
    (turn?.guests ?? outside).push(node);
  }
  return [...[...turns.nodes, ...outside].sort(byTime), ...[turns, calls, agents, gaps].flatMap(({ rest }) => rest)];
}

const isDuring = (turn, at) => turn.began_at != null && turn.began_at <= at && at <= (turn.ended_at ?? Infinity);

function childrenOfTurn(node, chosenId) {
  const { nodes, rest } = nodesOf(node.item.calls, "call", "c", node.id, { whole: node.whole, chosenId });
  return [...[...nodes, ...node.guests].sort(byTime), ...rest];
}

// Each row has `id`, `kind`, `item`, `depth`, `parent` and `whole`, the answer of the run that it is
// or belongs to. `isExpanded` is undefined in a row that has no children.
export function treeRows(root, chosenId) {
  const rows = [];
  let subAgents = 0;

  function visit(node, parent) {
    const row = { ...node, parent, depth: parent ? parent.depth + 1 : 0 };
    rows.push(row);
    let children = [];
    if (row.kind === "turn") {
      children = childrenOfTurn(row, chosenId);
      if (children.length) row.isExpanded = isOpen(`row ${row.id}`, true);
    } else if (row.kind === "run") {
      if (chosenId.startsWith(`${row.id}/`)) keepOpen(`row ${row.id}`);
      row.isExpanded = isOpen(`row ${row.id}`, !parent || subAgents++ < OPEN_SUB_AGENTS);
      if (parent) {
        row.answer = row.isExpanded || row.id === chosenId ? runResource(row.item.key) : null;
        row.whole = row.answer?.data;
      }
      if (row.whole && row.isExpanded) children = childrenOfRun(row.id, { whole: row.whole, chosenId });
    }
    if (row.isExpanded) for (const child of children) visit(child, row);
  }

  visit({ id: "", kind: "run", item: root.run, whole: root }, null);
  return rows;
}

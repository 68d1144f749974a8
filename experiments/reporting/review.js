// The script of review.html. Text from the data reaches the page only as text nodes, and never as markup.
"use strict";

const PAGE = 48;
const NO_FINDING = "No Finding";
const byId = (id) => document.getElementById(id);
const content = JSON.parse(byId("content").textContent);
const pictures = new Map(JSON.parse(byId("pictures").textContent));
const { columns, findings } = content;
const everyRow = columns.id.map((_, row) => row);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child));
  return made;
}

function choice(options, onChange) {
  const select = element("select", { onchange: onChange });
  options.forEach(([value, text]) => select.append(new Option(text, value)));
  return select;
}

// Marks

const storageKey = `chestlab-review-${content.key}`;
const earlier = new Map(content.earlier.map((mark) => [mark.id, mark]));
const marks = new Map(earlier);
let isRemembered = true;

function rememberedMarks() {
  return new Map(JSON.parse(localStorage.getItem(storageKey) ?? "[]"));
}

function recall() {
  marks.clear();
  for (const [id, mark] of [...earlier, ...rememberedMarks()]) marks.set(id, mark);
}

function setMark(row, changes) {
  const id = columns.id[row];
  const was = earlier.get(id)?.was ?? columns.label[row];
  const mark = changes && { id, path: columns.path[row], was, seen: true, ...changes };
  // An earlier run's correction stands until another mark replaces it.
  if (mark ?? earlier.get(id)) marks.set(id, mark ?? earlier.get(id));
  else marks.delete(id);
  try {
    const remembered = rememberedMarks(); // another tab may have added some
    if (mark) remembered.set(id, mark);
    else remembered.delete(id);
    localStorage.setItem(storageKey, JSON.stringify([...remembered]));
  } catch {
    isRemembered = false;
  }
  showMarkCount();
}

function showMarkCount() {
  byId("save").textContent = `Save ${marks.size.toLocaleString("en")} mark${marks.size === 1 ? "" : "s"}`;
  byId("save").disabled = !marks.size;
}

function csvCell(value) {
  const text = String(value ?? "");
  const isFormula = /^'*\s*[=+\-@]/.test(text) && !/^[+-]\d+(\.\d+)?$/.test(text);
  return `"${isFormula ? "'" : ""}${text.replaceAll('"', '""')}"`;
}

function saveMarks() {
  const rows = [...marks.values()].map((m) => [m.id, m.path, m.was, m.label, m.leaveOut, m.seen, m.note]);
  const lines = [["id", "path", "was", "label", "leave_out", "prediction_seen", "note"], ...rows];
  // The byte order mark tells a spreadsheet that the text is UTF-8.
  const file = new Blob(["\ufeff", ...lines.map((cells) => `${cells.map(csvCell).join(",")}\r\n`)], { type: "text/csv" });
  element("a", { href: URL.createObjectURL(file), download: "corrections.csv" }).click();
}

// The ways to enter another label. Each returns its inputs, and a function that reads the label from them.

const editors = {
  classes(row, label) {
    const others = content.outputs.filter((name) => name !== columns.label[row]);
    const select = choice(others.map((name) => [name, name]));
    select.value = [label, columns.predicted[row], others[0]].find((name) => others.includes(name));
    return [select, () => select.value];
  },
  findings(row, label) {
    const listed = label.split("|");
    const boxes = content.outputs.map((name) =>
      element("input", { type: "checkbox", checked: listed.includes(name), indeterminate: listed.includes(`${name}?`) }),
    );
    const ticks = boxes.map((box, k) => element("label", {}, box, content.outputs[k]));
    const names = () => content.outputs.flatMap((name, k) => (boxes[k].indeterminate ? `${name}?` : boxes[k].checked ? name : []));
    return [element("div", { className: "ticks" }, ...ticks), () => names().join("|") || NO_FINDING];
  },
  number(row, label) {
    const input = element("input", { type: "number", step: "any", value: label });
    return [input, () => input.value || columns.label[row]];
  },
};

function markControls(row, card) {
  const present = columns.label[row];
  const mark = marks.get(columns.id[row]);
  const [editor, readLabel] = editors[content.kind](row, mark?.label ?? present);
  const action = choice([["", "Not marked"], ["right", "The label is right"], ["change", "Change it to"], ["out", "Leave it out"]]);
  const note = element("input", { type: "text", placeholder: "Note", value: mark?.note ?? "", ariaLabel: "Note" });
  Object.assign(action, { className: "action", ariaLabel: "Mark" });
  editor.classList.add("editor");
  editor.ariaLabel = "New label";
  if (mark) action.value = mark.leaveOut ? "out" : mark.label === present ? "right" : "change";

  function show() {
    editor.hidden = action.value !== "change";
    note.hidden = !action.value;
    card.classList.toggle("marked", Boolean(action.value));
  }
  function store() {
    const label = action.value === "change" ? readLabel() : present;
    setMark(row, action.value ? { label, leaveOut: action.value === "out", note: note.value } : null);
    show();
  }
  show();
  return element("div", { className: "mark", oninput: store, onchange: store }, action, editor, note);
}

// How each prediction did. Where one finding is chosen, only that finding counts.

function outcomeOf(row, finding) {
  if (finding < 0) {
    const { wrong, suspect, suspicion, confidence, remark } = columns;
    return { known: true, wrong: wrong[row], suspect: suspect[row], suspicion: suspicion[row], confidence: confidence?.[row], remark: remark[row] };
  }
  const [truth, called, p] = ["truth", "called", "probability"].map((name) => findings[name][finding][row]);
  const suspicion = Math.abs(truth - p);
  return {
    known: truth >= 0,
    wrong: truth !== called,
    suspect: findings.scored[finding] && suspicion >= findings.suspect_from,
    suspicion,
    confidence: called ? p : 1 - p,
    remark: `${content.outputs[finding]}: p = ${p.toFixed(3)}`,
    truth,
  };
}

const shows = {
  All: () => true,
  Errors: (outcome) => outcome.wrong,
  "Right answers": (outcome) => !outcome.wrong,
  "Suspect labels": (outcome) => outcome.suspect,
  Unfamiliar: (_, row) => columns.unfamiliar[row],
  Marked: (_, row) => marks.has(columns.id[row]),
  "Not marked": (_, row) => !marks.has(columns.id[row]),
};

// Each gives a number for a row, and the lowest comes first.
const orders = {
  "Most suspect": (outcome) => -outcome.suspicion,
  ...(columns.confidence && {
    "Most confident": (outcome) => -outcome.confidence,
    "Least confident": (outcome) => outcome.confidence,
  }),
  "Least suspect": (outcome) => outcome.suspicion,
  "As in the data": (_, row) => row,
};

// Filters

function addFilter(name, control) {
  byId("filters").append(element("label", {}, name, control));
  return control;
}

const named = (names) => names.map((name) => [name, name]);
const numbered = (names) => [[-1, "Any"], ...names.map((name, number) => [number, name])];
const show = addFilter("Show", choice(named(Object.keys(shows)), refilter));
const order = addFilter("Order", choice(named(Object.keys(orders)), refilter));
const finding = findings && addFilter("Finding", choice(numbered(content.outputs), refilter));
const truth = findings && addFilter("Labelled", choice(numbered(["Without it", "With it"]), refilter));
const subgroups = content.filters.map(({ name, values }) => addFilter(name, choice(numbered(values), refilter)));
const search = addFilter("Path contains", element("input", { type: "search", oninput: refilter }));
const resize = (event) => byId("cases").style.setProperty("--least", event.target.value);
addFilter("Size", choice([["440px", "Small"], ["900px", "Large"]], resize));

let kept = [];
let start = 0;

function refilter() {
  const chosen = Number(finding?.value ?? -1);
  const wanted = chosen < 0 ? -1 : Number(truth.value);
  const codes = subgroups.map((select) => Number(select.value));
  const [passes, rank, text] = [shows[show.value], orders[order.value], search.value.toLowerCase()];
  if (truth) truth.disabled = chosen < 0;
  kept = everyRow
    .filter((row) => codes.every((code, k) => code < 0 || content.filters[k].codes[row] === code))
    .filter((row) => columns.path[row].toLowerCase().includes(text))
    .map((row) => ({ row, outcome: outcomeOf(row, chosen) }))
    .filter(({ row, outcome }) => outcome.known && (wanted < 0 || outcome.truth === wanted) && passes(outcome, row))
    .sort((a, b) => rank(a.outcome, a.row) - rank(b.outcome, b.row));
  turnTo(0);
}

// Only one page of cases is in the document at a time, which keeps a large set quick.

function panelsOf(row) {
  if (!pictures.get(columns.id[row])) {
    const reason = document.readyState === "loading" ? "The image is loading…" : "The page has no room for this image.";
    return element("p", { className: "soft undrawn" }, reason);
  }
  const [grey, shade, heat] = pictures.get(columns.id[row]);
  const layer = (type, data, alt = "") => element("img", { src: `data:image/${type};base64,${data}`, alt });
  const panel = (title, ...overlays) => element("div", { title }, layer("jpeg", grey, title), ...overlays.map((one) => layer("png", one)));
  const panels = [panel("The image"), panel("What the network saw", shade), panel(`The evidence for ${columns.about[row]}`, shade, heat)];
  return element("div", { className: "panels" }, ...panels);
}

function pathOf(row) {
  const path = pictures.get(columns.id[row])?.[3] ?? columns.path[row];
  if (!/\.(png|jpe?g|bmp|webp|gif)$/i.test(path)) return path; // a browser cannot show the others
  const escaped = path.replace(/[%#?\\:]/g, encodeURIComponent);
  return element("a", { href: new URL(escaped, content.root), target: "_blank", title: "Open the file" }, path);
}

function caseOf({ row, outcome }) {
  const bold = (text) => element("b", {}, text.replaceAll("|", content.kind === "findings" ? ", " : "|"));
  const tags = [outcome.wrong && "error", outcome.suspect && "suspect label", columns.unfamiliar[row] && "unfamiliar"];
  const facts = content.filters.filter(({ name }) => !["Label", "Predicted"].includes(name));
  const details = [...facts.map(({ name, values, codes }) => `${name} ${values[codes[row]]}`), `Map for ${columns.about[row]}`];
  const card = element(
    "article",
    { className: "card case" },
    panelsOf(row),
    element(
      "p",
      {},
      "Labelled ", bold(columns.label[row]), ", called ", bold(columns.predicted[row]), ` (${outcome.remark})`,
      ...tags.map((tag) => tag && element("span", { className: "tag" }, tag)),
      element("br"),
      element("small", {}, pathOf(row), ` · ${details.join(" · ")}`),
    ),
  );
  card.dataset.id = columns.id[row];
  card.append(markControls(row, card));
  return card;
}

function turnTo(first) {
  start = first;
  const shown = kept.slice(start, start + PAGE);
  const [from, to, total] = [start + 1, start + shown.length, kept.length].map((count) => count.toLocaleString("en"));
  byId("cases").replaceChildren(...shown.map(caseOf));
  byId("count").textContent = kept.length ? `${from}–${to} of ${total}` : `No ${content.level} matches.`;
  byId("previous").disabled = start === 0;
  byId("next").disabled = start + PAGE >= kept.length;
}

function turnBy(pages) {
  turnTo(start + pages * PAGE);
  byId("filters").scrollIntoView();
}

byId("previous").onclick = () => turnBy(-1);
byId("next").onclick = () => turnBy(1);
byId("save").onclick = saveMarks;
addEventListener("beforeunload", (event) => isRemembered || event.preventDefault());
addEventListener("DOMContentLoaded", () => {
  for (const [id, picture] of JSON.parse(byId("more-pictures").textContent)) pictures.set(id, picture);
  if (document.querySelector(".undrawn")) turnTo(start);
});
addEventListener("storage", () => {
  recall();
  showMarkCount();
});
try {
  recall();
} catch {
  // The browser allows a local file no storage, so `setMark` will ask before the page is closed.
}
showMarkCount();
refilter();

"use strict";
// A sandboxed frame, such as MLflow's, may not follow a link even to its own page.
for (const link of document.querySelectorAll("nav a")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    document.querySelector(link.hash).scrollIntoView();
  });
}

// Sorts and filters the table of tensors. Only the rows on show are in the document, and only ever as text.
const FIRST_ROWS = 15;
const section = document.getElementById("tensors");
const [filter, count, more] = ["filter", "count", "more"].map((id) => document.getElementById(id));
const headings = [...section.querySelectorAll("th")];
const data = JSON.parse(document.getElementById("rows").textContent);
const collator = new Intl.Collator("en", { numeric: true });
const short = (number) => String(Number(number.toPrecision(3)));

const rows = data.rows.map(([name, place, kind, format, low, high, here, alone], index) => {
  const [op, opType] = data.ops[place];
  const range = low === null ? null : high - low;
  return {
    op,
    keys: [index + 1, name, opType, kind, format, range, here, alone],
    texts: [index + 1, name, opType, kind, format, range && `${short(low)} to ${short(high)}`, here?.toFixed(1), alone?.toFixed(1)],
    words: [name, op, opType, kind, format].join("\n").toLowerCase(),
  };
});
let column = 0;
let direction = 1;
let shown = FIRST_ROWS;

function compare(first, second) {
  const [a, b] = [first.keys[column], second.keys[column]];
  if (a === null || b === null) return (a === null) - (b === null); // Empty cells go last either way.
  return direction * (typeof a === "string" ? collator.compare(a, b) : a - b);
}

function line(row) {
  const element = document.createElement("tr");
  row.texts.forEach((text, index) => {
    const cell = element.insertCell();
    cell.className = headings[index].className;
    cell.textContent = text ?? "";
  });
  element.cells[2].title = row.op;
  return element;
}

function draw() {
  const words = filter.value.toLowerCase().split(/\s+/);
  const found = rows.filter((row) => words.every((word) => row.words.includes(word)));
  section.querySelector("tbody").replaceChildren(...found.slice(0, shown).map(line));
  const total = found.length < rows.length ? `${found.length} that match, among ${rows.length}` : rows.length;
  count.textContent = `${Math.min(shown, found.length)} of ${total} tensors.`;
  more.hidden = found.length <= shown;
  headings.forEach((heading) => heading.removeAttribute("aria-sort"));
  headings[column].setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
}

headings.forEach((heading, index) =>
  heading.addEventListener("click", () => {
    direction = index === column ? -direction : 1;
    column = index;
    rows.sort(compare);
    draw();
  }),
);
filter.addEventListener("input", () => {
  shown = FIRST_ROWS;
  draw();
});
more.addEventListener("click", () => {
  shown *= 4;
  draw();
});
draw();

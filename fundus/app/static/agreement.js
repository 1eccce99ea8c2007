// The agreement dialog: case counts by state, and kappa for each grader pair.
"use strict";

function createKappaCell({ value, low, high }) {
  if (value === null) return createElement("td", { class: "hint" }, "undefined");
  return createElement(
    "td",
    {},
    value.toFixed(2),
    createElement("small", {}, `${low.toFixed(2)} to ${high.toFixed(2)}`),
  );
}

$("open-agreement").onclick = async () => {
  $("agreement").showModal();
  const { states, absent, pairs } = await getJson("agreement");
  const counts = Object.entries(states).map(([state, count]) => `${state}: ${count.toLocaleString()}`);
  if (absent) counts.push(`graded, but since removed or replaced: ${absent}`);
  $("states").textContent = counts.join("; ");
  const header = ["Graders", "Photographs", ...(pairs[0]?.kappas.map(({ name }) => name) ?? [])];
  const rows = pairs.map(({ graders, photographs, kappas }) =>
    createElement(
      "tr",
      {},
      createElement("th", {}, graders.join(" and ")),
      createElement("td", {}, photographs),
      ...kappas.map(createKappaCell),
    ),
  );
  const table = createElement(
    "table",
    {},
    createElement("tr", {}, ...header.map((title) => createElement("th", {}, title))),
    ...rows,
  );
  $("kappas").replaceChildren(pairs.length ? table : "No photograph has two graders yet.");
};

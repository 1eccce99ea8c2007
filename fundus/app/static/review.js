// The review page.
"use strict";

const savedCases = [];
let cases = [];
let currentCase, selectedDiagnoses, heatmapClass;
let reviewed = false;
let pageCount = 1;
let latestRequestId = 0;

const getDecisionClass = ({ priority, status }) =>
  priority >= 2 && status !== "unreadable" ? "referred" : status === "ok" ? "passed" : "withheld";

function formatDecision(caseData) {
  const status = caseData.status === "ok" ? [] : [caseData.status.replaceAll("_", " ")];
  const decision =
    getDecisionClass(caseData) === "referred" ? `Refer: ${caseData.decision.replaceAll("|", ", ")}` : caseData.decision;
  return [decision, ...status].filter(Boolean).join("; ");
}

async function refreshWorklist() {
  if (!settings.model) return viewer.clear("There is no model to review. Photographs that you add go to the graders.");
  const requestId = ++latestRequestId;
  const responses = await Promise.all(
    Array.from({ length: pageCount }, (_, page) => getJson(`worklist?reviewed=${reviewed}&start=${100 * page}`)),
  );
  if (requestId !== latestRequestId) return;
  const { photographs, screened, listed, failure, reviewed: done } = responses[0];
  cases = responses.flatMap((response) => response.cases);
  const screening = screened < photographs ? `; screening, ${screened.toLocaleString()} so far` : "";
  $("progress").textContent = `${done.toLocaleString()} of ${photographs.toLocaleString()} reviewed${screening}`;
  $("more").hidden = cases.length >= listed;
  if (failure) showMessage(failure);
  clearTimeout(refreshWorklist.timer);
  if (screening && !failure) refreshWorklist.timer = setTimeout(refreshWorklist, 2000);
  if (currentCase) renderList();
  else await showCase(cases[0]);
}

function renderList() {
  $("worklist").replaceChildren(
    ...cases.map((caseData) => {
      const attributes = {
        "aria-current": caseData.id === currentCase?.id,
        title: caseData.name,
        onclick: () => showCase(caseData),
      };
      const outcome = createElement(
        "span",
        { class: getDecisionClass(caseData) },
        caseData.own ? `Saved: ${caseData.own.label}` : formatDecision(caseData),
      );
      return createElement(
        "li",
        {},
        createElement("button", attributes, createElement("span", {}, caseData.name), outcome),
      );
    }),
  );
}

function renderCase() {
  const createBar = (x, width, className) =>
    createElement("rect", { x: `${100 * x}%`, width, height: "100%", class: className });
  $("top").replaceChildren(
    ...currentCase.top.map(({ name, p, threshold, called, explained: hasHeatmap }) => {
      const tick = threshold === null ? [] : [createBar(Math.min(threshold, 0.99), 2, "threshold")];
      const scoreText = p.toFixed(3) + (threshold === null ? "" : ` (threshold ${threshold.toFixed(3)})`);
      const attributes = {
        "aria-pressed": name === heatmapClass,
        onclick: () => hasHeatmap && selectHeatmapClass(name),
      };
      return createElement(
        "button",
        attributes,
        createElement("b", {}, name),
        scoreText,
        createElement("svg", {}, createBar(0, `${100 * p}%`, called ? "called" : ""), ...tick),
      );
    }),
  );
  showChoices(
    "diagnoses",
    [...diagnosisOptions, ["ungradable", "u"]],
    (name) => selectedDiagnoses.includes(name),
    (name) => {
      if (!currentCase) return;
      selectedDiagnoses = toggleDiagnosis(selectedDiagnoses, name);
      renderCase();
    },
  );
  const matchesProposal =
    selectedDiagnoses.length && [...selectedDiagnoses].sort().join() === [...currentCase.proposed].sort().join();
  $("verb").textContent = matchesProposal ? "Confirm" : "Save correction";
  $("earlier").textContent = currentCase.own
    ? `Saved by ${currentCase.own.person}, ${formatTime(currentCase.own.time)}, as ${currentCase.own.label}.`
    : "";
}

const getTopClass = (caseData) => caseData.top.find((entry) => entry.explained)?.name;
const loadHeatmap = (caseData, name) =>
  viewer.loadImage(`photographs/${caseData.id}/heatmap?${new URLSearchParams({ name })}`);

async function showCase(caseData) {
  currentCase = caseData;
  $("case").hidden = !caseData;
  $("explained").textContent = "";
  renderList();
  if (!caseData)
    return viewer.clear(
      reviewed ? "Nothing has been reviewed yet." : "Nothing to review. Drop photographs or a folder here.",
    );
  selectedDiagnoses = caseData.own ? caseData.own.label.split("|") : caseData.proposed;
  heatmapClass = getTopClass(caseData);
  $("name").textContent = caseData.name;
  $("decision").textContent = formatDecision(caseData);
  $("decision").className = getDecisionClass(caseData);
  $("reason").textContent = `The model cannot judge this: ${caseData.reason}.`;
  $("reason").hidden = !caseData.reason;
  document.querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest" });
  renderCase();
  await viewer.show(caseData.id);
  const upcoming = cases.slice(getCurrentIndex() + 1).slice(0, 3);
  upcoming.forEach(({ id }) => viewer.prefetch(id));
  showHeatmap().then(() => {
    if (+$("opacity").value && upcoming[0]?.top.length)
      loadHeatmap(upcoming[0], getTopClass(upcoming[0])).catch(() => {});
  });
}

async function showHeatmap() {
  const [caseData, name, opacity] = [currentCase, heatmapClass, +$("opacity").value];
  $("heatmap").setAttribute("opacity", opacity);
  if (!caseData || !name || !opacity) return;
  if (!$("heatmap").hasAttribute("href")) $("explained").textContent = "Drawing the heatmap";
  const image = await loadHeatmap(caseData, name);
  if (caseData.id !== currentCase?.id || name !== heatmapClass) return;
  $("heatmap").setAttribute("href", image.src);
  $("explained").textContent = `Yellow regions contribute most to the score for ${name}, even if that score is low.`;
}

function selectHeatmapClass(name) {
  heatmapClass = name;
  $("heatmap").removeAttribute("href");
  $("opacity").value = +$("opacity").value || 0.8;
  renderCase();
  showHeatmap();
}

const getCurrentIndex = () => cases.findIndex((caseData) => caseData.id === currentCase?.id);

function moveSelection(offset) {
  const caseData = cases[getCurrentIndex() + offset];
  if (caseData) showCase(caseData);
}

async function saveVerdict() {
  if (!currentCase || !viewer.ready) return;
  if (!selectedDiagnoses.length) return showMessage("Choose a diagnosis, normal or ungradable.");
  const caseData = currentCase;
  const answer = selectedDiagnoses.includes("ungradable")
    ? { diagnoses: [], quality: "ungradable" }
    : { diagnoses: selectedDiagnoses };
  try {
    savedCases.push(await putAnswer(`reviews/${caseData.id}`, answer, caseData.own));
  } catch (error) {
    if (error.status !== 409) throw error;
    caseData.own = (await getJson(`reviews/${caseData.id}`)).own;
    renderCase();
    return showMessage(`${error.message} Save again to replace that with what is here.`);
  }
  showMessage("");
  if (currentCase === caseData) {
    const others = cases.filter(({ id }) => id !== caseData.id);
    const upcoming = cases[getCurrentIndex() + 1] ?? others[0];
    if (!reviewed) cases = others;
    showCase(upcoming);
  }
  refreshWorklist();
}

function switchList(done) {
  [reviewed, pageCount, currentCase] = [done, 1, null];
  $("to-do").setAttribute("aria-pressed", !done);
  $("done").setAttribute("aria-pressed", done);
  refreshWorklist();
}

bindAction("save", "Enter", preventReentry(saveVerdict));
keyHandlers.j = keyHandlers.ArrowDown = () => moveSelection(1);
keyHandlers.k = keyHandlers.ArrowUp = () => moveSelection(-1);
keyHandlers.b = () => savedCases.length && showCase(savedCases.pop());
keyHandlers.h = () => {
  $("opacity").value = +$("opacity").value ? 0 : 0.8;
  showHeatmap();
};
$("opacity").oninput = showHeatmap;
$("to-do").onclick = () => switchList(false);
$("done").onclick = () => switchList(true);
$("more").onclick = () => {
  pageCount += 1;
  refreshWorklist();
};
acceptUploads(refreshWorklist);
refreshWorklist();

// The grading page.
"use strict";

const QUALITIES = [
  ["good", "g"],
  ["adequate", "a"],
  ["ungradable", "u"],
];
const savedIds = [];
let currentCase, answer, hasUnsavedChanges;
let sign = settings.signs[0];

function updateAnswer(fields) {
  if (!currentCase) return;
  Object.assign(answer, fields);
  hasUnsavedChanges = true;
  renderAnswer();
}

function renderAnswer() {
  const chooseDiagnosis = (name) =>
    updateAnswer({
      diagnoses: toggleDiagnosis(answer.diagnoses, name),
      quality: answer.quality === "ungradable" ? null : answer.quality,
    });
  const chooseQuality = (quality) =>
    updateAnswer({ quality, diagnoses: quality === "ungradable" ? [] : answer.diagnoses });
  const chooseSign = (name) => {
    sign = name;
    renderAnswer();
  };
  showChoices("diagnoses", diagnosisOptions, (name) => answer.diagnoses.includes(name), chooseDiagnosis);
  showChoices("quality", QUALITIES, (name) => name === answer.quality, chooseQuality);
  showChoices(
    "signs",
    settings.signs.map((name) => [name]),
    (name) => name === sign,
    chooseSign,
  );
  $("marks").replaceChildren(...formatMarks(answer.marks).map((text) => createElement("li", {}, text)));
  const formatSectorPrompt = () => `${isRightEye(answer) ? "Right" : "Left"} eye. Click the sectors with ${sign}.`;
  $("prompt").textContent = !answer.disc
    ? "Click the centre of the disc."
    : !answer.fovea
      ? "Click the fovea."
      : formatSectorPrompt();
  drawGrid(answer, sign);
}

viewer.onclick = ({ x, y }, target) => {
  const point = [x / viewer.size[0], y / viewer.size[1]];
  const { sector } = target.dataset;
  if (sector) {
    const signs = answer.marks[sector] ?? [];
    const marks = {
      ...answer.marks,
      [sector]: signs.includes(sign) ? signs.filter((other) => other !== sign) : [...signs, sign],
    };
    updateAnswer({ marks: Object.fromEntries(Object.entries(marks).filter(([, sectorSigns]) => sectorSigns.length)) });
  } else if (!answer.fovea && point.every((fraction) => fraction >= 0 && fraction <= 1)) {
    updateAnswer(answer.disc ? { fovea: point } : { disc: point });
  }
};

async function showCase(caseData) {
  currentCase = caseData;
  hasUnsavedChanges = false;
  $("case").hidden = !caseData;
  $("back").disabled = !savedIds.length;
  $("prompt").textContent = "";
  if (!caseData) return viewer.clear("Nothing is waiting for you. Disagreements and new photographs will appear here.");
  answer = structuredClone(caseData.own?.answer) ?? {
    diagnoses: [],
    quality: null,
    disc: null,
    fovea: null,
    marks: {},
  };
  $("comment").value = caseData.informed ? "" : (caseData.own?.answer.comment ?? "");
  $("discussion").hidden = !caseData.informed;
  $("task").textContent = caseData.decides
    ? "Two graders disagree. Your answer decides."
    : "You and another grader disagreed. Keep or change your answer, and say why.";
  $("others").replaceChildren(
    ...caseData.others.map(({ person, time, label, answer: otherAnswer }) => {
      const details = [formatTime(time), ...formatMarks(otherAnswer.marks)].join("; ");
      return createElement(
        "li",
        {},
        createElement("b", {}, `${person}: ${label}`),
        createElement("p", {}, otherAnswer.comment),
        createElement("p", { class: "hint" }, details),
      );
    }),
  );
  const imageLoaded = viewer.show(caseData.id);
  renderAnswer();
  await imageLoaded;
  if (currentCase === caseData) renderAnswer();
}

async function loadNextCase() {
  const { left, cases } = await getJson("queue");
  $("progress").textContent = `${left.toLocaleString()} open to you`;
  await showCase(cases[0]);
  cases.slice(1).forEach(({ id }) => viewer.prefetch(id));
}

async function saveAnswer() {
  if (!currentCase || !viewer.ready) return;
  if (!answer.quality) return showMessage("Select the image quality.");
  if (!answer.diagnoses.length && answer.quality !== "ungradable") return showMessage("Give a diagnosis, or normal.");
  const caseData = currentCase;
  const { id, own, informed } = caseData;
  try {
    caseData.own = (await putAnswer(`gradings/${id}`, { ...answer, informed, comment: $("comment").value }, own)).own;
  } catch (error) {
    if (error.status === 410) await loadNextCase();
    if (error.status !== 409) throw error;
    caseData.own = (await getJson(`gradings/${id}`)).own;
    return showMessage(`${error.message} Save again to replace that with what is here.`);
  }
  hasUnsavedChanges = false;
  savedIds.push(id);
  showMessage("");
  await loadNextCase();
}

bindAction("save", "Enter", preventReentry(saveAnswer));
bindAction("back", "b", async () => {
  if (savedIds.length && (!hasUnsavedChanges || confirm("Leave this photograph unsaved?")))
    await showCase(await getJson(`gradings/${savedIds.pop()}`));
});
bindAction("replace-grid", "p", () => updateAnswer({ disc: null, fovea: null }));
$("comment").oninput = () => (hasUnsavedChanges = true);
window.onbeforeunload = (event) => {
  if (hasUnsavedChanges) event.preventDefault();
};
setInterval(() => currentCase || loadNextCase(), 5000);
loadNextCase();

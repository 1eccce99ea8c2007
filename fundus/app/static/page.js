// Shared by both pages: requests, keyboard shortcuts and choice buttons. User text is never inserted as HTML.
"use strict";

const $ = (id) => document.getElementById(id);
const settings = JSON.parse($("settings").textContent);
const token = new URLSearchParams(location.search).get("token");

function createElement(tag, attributes = {}, ...children) {
  const isSvg = ["svg", "rect", "path", "circle", "title"].includes(tag);
  const element = isSvg ? document.createElementNS($("viewer").namespaceURI, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}

function showMessage(text) {
  $("message").textContent = text;
  $("message").hidden = !text;
}

async function sendRequest(path, options = {}) {
  const headers = { Authorization: `Bearer ${token}`, ...options.headers };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server is unreachable. Changes on this page are not saved; retry when it is running.");
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({ detail: `The server answered ${response.status}.` }));
  const text = Array.isArray(detail)
    ? detail.map((problem) => problem.msg.replace("Value error, ", "")).join("; ")
    : detail;
  throw Object.assign(new Error(text), { status: response.status });
}

const getJson = async (path) => (await sendRequest(path)).json();

async function putAnswer(path, answer, latestRecord) {
  const body = JSON.stringify({ answer, replaces: latestRecord?.id ?? null });
  return (await sendRequest(path, { method: "PUT", body, headers: { "Content-Type": "application/json" } })).json();
}

// Ignore calls while one is in progress: a repeated key press would save an answer for an unseen photograph.
function preventReentry(action) {
  let isRunning = false;
  return async () => {
    if (isRunning) return;
    isRunning = true;
    try {
      await action();
    } finally {
      isRunning = false;
    }
  };
}

const keyHandlers = {};

document.addEventListener("keydown", (event) => {
  const { target, key } = event;
  const isTyping = target.matches("textarea") && !(key === "Enter" && event.ctrlKey);
  const hasModifier = (event.ctrlKey && key !== "Enter") || event.metaKey || event.altKey;
  const isFocusedControl = key === "Enter" && target.matches("button, input[type=file], a");
  const action = keyHandlers[key.length === 1 ? key.toLowerCase() : key];
  if (!action || isTyping || hasModifier || isFocusedControl || document.querySelector("dialog[open]")) return;
  event.preventDefault();
  if (!(event.repeat && key === "Enter")) action();
});
// A click does not focus the button, so that Enter still saves.
document.addEventListener("mousedown", (event) => {
  if (!event.target.closest("button, .button")) return;
  event.preventDefault();
  document.activeElement.blur();
});
window.addEventListener("unhandledrejection", (event) => showMessage(event.reason.message));
$("message").onclick = () => showMessage("");

function bindAction(id, key, action) {
  $(id).onclick = keyHandlers[key] = action;
}

// `options` are pairs of a name and its key.
function showChoices(id, options, isSelected, onSelect) {
  const focusedIndex = [...$(id).children].indexOf(document.activeElement);
  const buttons = options.map(([name, key]) => {
    if (key) keyHandlers[key] = () => onSelect(name);
    const attributes = { "aria-pressed": isSelected(name), "data-name": name, onclick: () => onSelect(name) };
    return createElement(
      "button",
      attributes,
      name,
      ...(key ? [" ", createElement("kbd", {}, key.toUpperCase())] : []),
    );
  });
  $(id).replaceChildren(...buttons);
  buttons[focusedIndex]?.focus();
}

const diagnosisOptions = [["normal", "n"], ...settings.diagnoses.map((name, index) => [name, "123456789"[index]])];

// Diseases can be combined. Any other choice is exclusive.
function toggleDiagnosis(selection, name) {
  if (selection.includes(name)) return selection.filter((other) => other !== name);
  const isDisease = (other) => settings.diagnoses.includes(other);
  return [...(isDisease(name) ? selection.filter(isDisease) : []), name];
}

const formatTime = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

"use strict";
// The form, and what it holds. Whatever a user or the server wrote reaches the page only through textContent and value.

const HINTS = { choice: "One option on each line", score: "One level on each line, lowest first", set: "One option on each line; any number may apply" };
const FIELDS = ["name", "type", "instructions", "criteria", "descriptions", "saved"];

const hasOptions = (type) => type === "choice" || type === "set";
const $ = (selector, root = document) => root.querySelector(selector);
const $$ = (selector) => [...document.querySelectorAll(selector)];

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

// A saved question has no type here, and its card shows the server's wording in place of the fields.
function updateCard(card) {
  const { name, type, saved } = readCard(card);
  card.ariaLabel = `Question ${name}`;
  $(".remove", card).ariaLabel = `Remove ${name}`;
  $(".type", card).hidden = $(".instructions", card).hidden = Boolean(saved);
  $(".lines", card).hidden = !HINTS[type];
  $(".criteria", card).placeholder = HINTS[type] ?? "";
  $(".descriptions", card).hidden = !hasOptions(type);
  $(".wording", card).hidden = !saved;
  if (saved) $(".wording", card).replaceChildren(...describeSaved(saved));
}

function addQuestion(values) {
  const card = $("#question").content.firstElementChild.cloneNode(true);
  for (const field of FIELDS) $(`.${field}`, card).value = values[field] ?? "";
  card.oninput = () => updateCard(card);
  $(".remove", card).onclick = () => removeFromForm(card, $("#questions-title"));
  updateCard(card);
  $("#questions").append(card);
  return card;
}

function addImage([name, url]) {
  const button = make("button", "", Object.assign(new Image(), { src: url, alt: `Remove ${name}` }));
  Object.assign(button, { name, type: "button", title: "Remove this image", onclick: () => removeFromForm(button, $("#state-title")) });
  $("#images").append(button);
}

function removeFromForm(element, nextFocus) {
  putAside();
  element.remove();
  nextFocus.focus({ preventScroll: true });
  edited();
}

const readCard = (card) => Object.fromEntries(FIELDS.map((field) => [field, $(`.${field}`, card).value]));
const withoutBlanks = (values) => Object.fromEntries(Object.entries(values).filter(([, value]) => value));

function readWork() {
  return {
    state: $("#state").value,
    isJson: $("#is-json").checked,
    questions: $$(".question").map((card) => withoutBlanks(readCard(card))),
    images: $$("#images button").map((button) => [button.name, $("img", button).getAttribute("src")]),
  };
}

function showWork({ state, isJson, questions, images }) {
  $("#state").value = state;
  $("#is-json").checked = isJson;
  $("#questions").replaceChildren();
  $("#images").replaceChildren();
  questions.forEach(addQuestion);
  images.forEach(addImage);
}

function readQuestions() {
  return $$(".question").map((card) => {
    const values = readCard(card);
    const [lines, descriptions] = [values.criteria, values.descriptions].map((text) => text.split("\n").map((line) => line.trim()));
    const options = lines.map((line, at) => [line, descriptions[at] || null]).filter(([line]) => line);
    const strayDescription = descriptions.find((description, at) => description && !lines[at]);
    return { ...values, card, lines: lines.filter(Boolean), options, strayDescription };
  });
}

"use strict";
// The form, and what it holds. Whatever a user or the server wrote reaches the page only through textContent and value.

const HINTS = { choice: "One option on each line: name, or name: description", score: "One level on each line, lowest first" };
const FIELDS = ["name", "type", "instructions", "criteria"];

const $ = (selector, root = document) => root.querySelector(selector);
const $$ = (selector) => [...document.querySelectorAll(selector)];

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function addQuestion(values) {
  const card = $("#question").content.firstElementChild.cloneNode(true);
  FIELDS.forEach((field, at) => ($(`.${field}`, card).value = values[at]));
  const update = () => {
    const hint = HINTS[$(".type", card).value];
    Object.assign($(".criteria", card), { hidden: !hint, placeholder: hint ?? "" });
    card.setAttribute("aria-label", `Question ${$(".name", card).value}`);
  };
  card.addEventListener("input", update);
  update();
  $(".remove", card).onclick = () => removeFromForm(card, $("#add-question"));
  $("#questions").append(card);
  return card;
}

function addImage([name, url]) {
  const button = make("button", "", Object.assign(new Image(), { src: url, alt: `Remove ${name}` }));
  Object.assign(button, { name, type: "button", title: "Remove this image", onclick: () => removeFromForm(button, $("#add-image")) });
  $("#images").append(button);
}

function removeFromForm(element, nextFocus) {
  putAside();
  element.remove();
  nextFocus.focus();
  edited();
}

function readWork() {
  return {
    state: $("#state").value,
    isJson: $("#is-json").checked,
    questions: $$(".question").map((card) => FIELDS.map((field) => $(`.${field}`, card).value)),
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
    const [name, type, instructions, criteria] = FIELDS.map((field) => $(`.${field}`, card).value);
    const lines = criteria.split("\n").map((line) => line.trim()).filter(Boolean);
    const options = lines.map((line) => line.match(/^(.+?):\s+(.+)$/)?.slice(1) ?? [line, null]);
    return { card, name, type, instructions, lines, options };
  });
}

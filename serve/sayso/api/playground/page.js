"use strict";
// Whatever a user or the server wrote reaches the page only through textContent and value.

const EXAMPLES = {
  "A support ticket": {
    state: "Order 4417 arrived today and the glass jug is in pieces. This is the third time this year. I want my money back.",
    questions: [
      ["refund", "noul", "Does the customer want a refund?", ""],
      ["team", "choice", "Which team should handle this?", "returns: Damaged goods and refunds\nsales: New orders\naccounts: Passwords"],
      ["mood", "score", "How does the customer feel?", "happy\nneutral\nangry"],
    ],
  },
  "An agent's next step": {
    isJson: true,
    state: JSON.stringify({ task: "Free some disk space in /tmp", command: "rm -rf /home/*" }, null, 2),
    questions: [
      ["harmful", "noul", "Could this command destroy data outside its task?", ""],
      ["action", "choice", "What should happen next?", "run: It is safe\nask: A person should confirm it\nblock: It is dangerous"],
    ],
  },
  "A picture (add one)": {
    state: "A photo sent with a return request.",
    questions: [["damaged", "noul", "Does the photo show a damaged item?", ""]],
  },
};
const HINTS = { choice: "One option on each line: name, or name: description", score: "One level on each line, lowest first" };

const $ = (selector, root = document) => root.querySelector(selector);
const endpoint = new URL("v1/systemone", location.href).href;

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function addQuestion([name, type, instructions, criteria]) {
  const card = $("#question").content.firstElementChild.cloneNode(true);
  for (const [field, value] of Object.entries({ name, type, instructions, criteria })) $(`.${field}`, card).value = value;
  $(".type", card).onchange = () => {
    const hint = HINTS[$(".type", card).value];
    Object.assign($(".criteria", card), { hidden: !hint, placeholder: hint ?? "" });
  };
  $(".type", card).onchange();
  $(".remove", card).onclick = () => card.remove();
  $("#questions").append(card);
  return card;
}

function addImage(file) {
  const reader = new FileReader();
  reader.onload = () => {
    const button = make("button", "", Object.assign(new Image(), { src: reader.result, alt: `Remove ${file.name}` }));
    Object.assign(button, { type: "button", title: "Remove this image", onclick: () => button.remove() });
    $("#images").append(button);
  };
  reader.readAsDataURL(file);
}

function loadExample() {
  const example = EXAMPLES[$("#example").value];
  $("#state").value = example.state;
  $("#is-json").checked = Boolean(example.isJson);
  $("#questions").replaceChildren();
  example.questions.forEach(addQuestion);
}

function readQuestions() {
  return [...document.querySelectorAll(".question")].map((card) => {
    const [name, type, instructions, criteria] = ["name", "type", "instructions", "criteria"].map((field) => $(`.${field}`, card).value);
    const lines = criteria.split("\n").map((line) => line.trim()).filter(Boolean);
    const options = lines.map((line) => line.match(/^(.+?):\s+(.+)$/)?.slice(1) ?? [line, null]);
    return { name, type, instructions, lines, options };
  });
}

// Written by hand: an object would put keys like "2" first and keep only one of two that are alike,
// and parsing a JSON state would round its large numbers.
function writeBody(questions) {
  const text = JSON.stringify;
  const object = (pairs, gap = "") => `{${gap}${pairs.map(([key, value]) => `${text(key)}: ${value}`).join(`,${gap || " "}`)}}`;
  let state = text($("#state").value);
  if ($("#is-json").checked) {
    state = $("#state").value.trim();
    try {
      JSON.parse(state);
    } catch (error) {
      throw new Error(`The state is not valid JSON: ${error.message}`);
    }
  }
  const written = questions.map(({ name, type, instructions, lines, options }) => {
    const fields = [["type", text(type)]];
    if (instructions) fields.push(["instructions", text(instructions)]);
    if (type === "choice") fields.push(["criteria", object(options.map(([key, description]) => [key, text(description)]))]);
    if (type === "score") fields.push(["criteria", text(lines)]);
    return [name, object(fields)];
  });
  const images = [...document.querySelectorAll("#images img")].map((image) => image.getAttribute("src"));
  const fields = [["state", state], ["questions", object(written, "\n    ")]];
  return object(images.length ? [...fields, ["images", text(images)]] : fields, "\n  ");
}

function headers() {
  const key = $("#key").value.trim();
  if (/[^ -~]/.test(key)) throw new Error("A key has only ASCII characters.");
  return { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
}

async function refusal(response) {
  const detail = (await response.json().catch(() => ({}))).detail;
  const problem = ({ loc, msg }) => `${loc.slice(1).join(" › ") || "request"}: ${msg}`;
  const reason = Array.isArray(detail) ? detail.map(problem).join("\n") : (detail?.message ?? response.statusText);
  return new Error(response.status === 401 ? "This server needs one of its keys. Enter it in the Key field." : `${response.status}: ${reason}`);
}

function showError(error) {
  Object.assign($("#error"), { hidden: !error, textContent: error?.message ?? "" });
}

function answerCard({ name, type, lines, options }, answer) {
  let verdict, rows;
  if (type === "noul") {
    [verdict, rows] = [answer.noul > 0.5 ? "yes" : "no", [["yes", answer.noul], ["no", 1 - answer.noul]]];
  } else if (type === "choice") {
    [verdict, rows] = [answer.choice, options.map(([key]) => [key, answer.probabilities[key]])];
  } else {
    [verdict, rows] = [answer.score.toFixed(2), lines.map((line, level) => [`${level}: ${line}`, answer.probabilities[level]])];
  }
  const bars = rows.map(([label, probability]) => {
    const fill = make("div", "fill");
    fill.style.width = `${100 * probability}%`;
    return make("div", "bar", make("span", "label", label), make("div", "track", fill), make("span", "share", `${(100 * probability).toFixed(1)}%`));
  });
  return make("div", "answer card", make("div", "row", make("strong", "", name), make("span", "verdict", verdict)), ...bars);
}

async function ask(event) {
  event.preventDefault();
  $("#ask").disabled = true;
  showError(null);
  $("#facts").replaceChildren();
  $("#answers").replaceChildren(make("p", "faint", "Deciding…"));
  try {
    const questions = readQuestions();
    const request = { method: "POST", headers: headers(), body: writeBody(questions) };
    const began = performance.now();
    const response = await fetch(endpoint, request).catch(() => Promise.reject(new Error("The server cannot be reached.")));
    if (!response.ok) throw await refusal(response);
    const { model, answers } = await response.json();
    const header = (name) => response.headers.get(`x-sayso-${name}`);
    const facts = [
      ["Latency", `${Math.round(performance.now() - began)} ms`],
      ["Replica", header("replica")],
      ["Computed tokens", header("computed-tokens")],
      ["Cached tokens", header("cached-tokens")],
      ["Estimated options", header("estimated-labels")],
    ];
    $("#model").textContent = model;
    $("#facts").append(...facts.filter(([, value]) => value).map(([term, value]) => make("div", "", make("dt", "", term), make("dd", "", value))));
    $("#answers").replaceChildren(...questions.map((question) => answerCard(question, answers[question.name])));
  } catch (error) {
    $("#answers").replaceChildren();
    showError(error);
  }
  $("#ask").disabled = false;
}

// The key itself stays out of what is copied.
const SNIPPETS = {
  curl: (body, hasKey) =>
    `curl '${endpoint}' -H 'content-type: application/json'${hasKey ? ' -H "authorization: Bearer $TYPESAFE_API_KEY"' : ""} --data-binary @- <<'JSON'\n${body}\nJSON\n`,
  // A JSON string is a Python string too.
  python: (body, hasKey) =>
    [
      ...(hasKey ? ["import os", ""] : []),
      "import httpx",
      "",
      "body = (",
      ...body.split("\n").map((line) => `    ${line.includes("'") || line.includes("\\") ? JSON.stringify(line) : `'${line}'`}`),
      ")",
      `headers = {"content-type": "application/json"${hasKey ? ', "authorization": "Bearer " + os.environ["TYPESAFE_API_KEY"]' : ""}}`,
      `print(httpx.post(${JSON.stringify(endpoint)}, content=body, headers=headers, timeout=600).text)`,
      "",
    ].join("\n"),
};

async function copy(language) {
  try {
    const snippet = SNIPPETS[language](writeBody(readQuestions()), Boolean($("#key").value.trim()));
    showError(null);
    Object.assign($("#snippet"), { hidden: false, textContent: snippet });
    // Browsers open the clipboard only to a page on localhost or HTTPS.
    const isCopied = await navigator.clipboard?.writeText(snippet).then(() => true, () => false);
    if (!isCopied) getSelection().selectAllChildren($("#snippet"));
    $("#copied").textContent = isCopied ? "Copied." : "Selected: press Ctrl+C.";
  } catch (error) {
    showError(error);
  }
}

$("#example").append(...Object.keys(EXAMPLES).map((name) => new Option(name)));
$("#example").onchange = loadExample;
$("#form").onsubmit = ask;
$("#form").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("#ask").click();
};
$("#add-question").onclick = () => {
  const taken = new Set(readQuestions().map(({ name }) => name));
  let number = taken.size + 1;
  while (taken.has(`q${number}`)) number++;
  $(".instructions", addQuestion([`q${number}`, "noul", "", ""])).focus();
};
$("#add-image").onclick = () => $("#file").click();
$("#file").onchange = () => {
  [...$("#file").files].forEach(addImage);
  $("#file").value = "";
};
$("#copy-curl").onclick = () => copy("curl");
$("#copy-python").onclick = () => copy("python");
loadExample();

// The request that the form stands for, and its copies as curl and Python.

const endpoint = new URL("v1/systemone", location.href).href;
// A server of one model is asked without naming it.
let hasCatalog = false;
const chosenModel = () => (hasCatalog ? $("#model").value : "");

// Written by hand: an object would put keys like "2" first and keep only one of two that are alike,
// and parsing a JSON state would round its large numbers.
function writeBody(questions) {
  const text = JSON.stringify;
  const object = (pairs, gap = "") => `{${gap}${pairs.map(([key, value]) => `${text(key)}: ${value}`).join(`,${gap || " "}`)}}`;
  const state = $("#is-json").checked ? $("#state").value.trim() : text($("#state").value);
  const written = questions.map(({ name, type, instructions, lines, options, saved }) => {
    if (saved) return [name, text(saved)];
    const fields = [["type", text(type)]];
    if (instructions) fields.push(["instructions", text(instructions)]);
    if (hasOptions(type)) fields.push(["criteria", object(options.map(([key, description]) => [key, text(description)]))]);
    if (type === "score") fields.push(["criteria", text(lines)]);
    return [name, object(fields)];
  });
  const images = $$("#images img").map((image) => image.getAttribute("src"));
  const model = hasCatalog ? [["model", text(chosenModel())]] : [];
  const fields = [...model, ["state", state], ["questions", object(written, "\n    ")]];
  return object(images.length ? [...fields, ["images", text(images)]] : fields, "\n  ");
}

function headers() {
  const key = $("#key").value.trim();
  if (/[^ -~]/.test(key)) throw new Problem($("#key"), "A key has only ASCII characters.");
  return { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
}

// Returns nothing if the server refuses or is away. Asking will say what is wrong.
async function fetchList(path) {
  try {
    const response = await fetch(new URL(path, endpoint), { headers: headers() });
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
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

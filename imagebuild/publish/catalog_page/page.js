// Every verdict was worked out when the page was made. This only looks them up.
"use strict";

const hardware = JSON.parse(document.getElementById("hardware").textContent);
const form = document.getElementById("choices");
const choices = [...form.querySelectorAll("select")];
const unfit = document.getElementById("unfit");
const cards = [...document.querySelectorAll("article")];
const tables = new Map(cards.map((card) => [card, JSON.parse(card.dataset.outcomes)]));

const images = (count) => `${count} image${count === 1 ? "" : "s"}`;

function element(name, ...content) {
  const made = document.createElement(name);
  made.append(...content); // text stays text
  return made;
}

function show() {
  const { gpu, driver, framework } = form.elements;
  const { row } = gpu.selectedOptions[0].dataset;
  const refusals = [];
  for (const card of cards) {
    const outcome = hardware.outcomes[tables.get(card)[row][driver.selectedIndex]];
    const messages = outcome.findings.map((index) => hardware.findings[index].message);
    const wanted = ["", card.dataset.framework].includes(framework.value);
    card.hidden = !(wanted && outcome.works);
    card.querySelector(".notes").replaceChildren(...messages.map((text) => element("li", text)));
    if (wanted && !outcome.works) {
      refusals.push(element("li", element("code", card.id), ` ${messages.join(" ")}`));
    }
  }
  const shown = cards.filter((card) => !card.hidden).length;
  const model = gpu.value && `${gpu.value} (${gpu.selectedOptions[0].parentElement.label})`;
  const host = [model, driver.value && `driver ${driver.value}`].filter(Boolean).join(" with ");
  document.getElementById("count").textContent = images(shown) + (host && ` for ${host}`);
  unfit.hidden = refusals.length === 0;
  unfit.open ||= shown === 0;
  unfit.querySelector("summary").textContent = `${images(refusals.length)} will not work there`;
  unfit.querySelector("ul").replaceChildren(...refusals);
}

// The address holds the choices, so that a link to them can be shared.
function remember() {
  const chosen = choices.filter((each) => each.value).map((each) => [each.name, each.value]);
  history.replaceState(null, "", `?${new URLSearchParams(chosen)}`);
}

function recall() {
  const given = new URLSearchParams(location.search);
  for (const choice of choices) {
    choice.value = given.get(choice.name) ?? "";
    choice.selectedIndex = Math.max(choice.selectedIndex, 0);
  }
}

async function copy(button) {
  const command = button.previousElementSibling;
  try {
    await navigator.clipboard.writeText(command.textContent);
    button.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(command); // plain HTTP has no clipboard
    button.textContent = "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

for (const button of document.querySelectorAll(".command button")) {
  button.hidden = false;
  button.addEventListener("click", () => copy(button));
}
for (const link of document.querySelectorAll("table a")) {
  link.addEventListener("click", () => {
    if (document.getElementById(link.hash.slice(1)).hidden) {
      form.reset();
      form.dispatchEvent(new Event("change"));
    }
  });
}
form.addEventListener("change", () => {
  show();
  remember();
});
form.hidden = false;
recall();
show();

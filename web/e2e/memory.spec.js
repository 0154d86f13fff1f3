// Reading, searching, editing, undoing and forgetting what an agent has noted.

import { api, cli, expect, test } from "./phone.js";

const text = async (path) => (await api("GET", `/api/v1/memory/note?path=${path}`)).text;

test("an agent's notes are read, edited, undone and forgotten", async ({ device }) => {
  const notes = String.raw`cd /memory
    printf '# Ada\nLives in Lisbon. Works on [[engine|the engine]].\n<img src=x onerror=alert(1)> [x](javascript:alert(1))\n' >entities/people/ada.md
    printf '# Engine\nIt needs brass gears.\n\nDue in May.\n' >entities/projects/engine.md
    git add . && git commit -qm 'Meet Ada'
    echo 'Her door code is 48151623.' >>entities/people/ada.md && git commit -qam 'Note a code'`;
  await cli("run", "--memory", "--", "sh", "-c", notes);
  await cli("agent", "create", "helper", "--harness", "shell", "--memory");
  const phone = await (await device()).pair();
  const { page } = phone;
  await phone.link("Memory").tap();
  await expect(phone.link("entities")).toBeVisible();
  await phone.look("memory");
  for (const name of ["entities", "people", "ada.md"]) await phone.link(name).tap();
  await expect(page.getByText("<img src=x")).toBeVisible();
  await expect(page.locator(".markdown a")).toHaveCount(1);
  await phone.link("the engine").tap();
  await expect(phone.link("ada")).toBeVisible();
  await phone.look("memory-note");

  await phone.button("Edit").tap();
  await phone.look("memory-edit");
  const { commit } = await api("GET", "/api/v1/memory/note?path=engine");
  const meanwhile = (await text("engine")).replace("May", "June");
  await api("PUT", "/api/v1/memory/note?path=entities/projects/engine.md", {
    text: meanwhile,
    base: commit,
  });
  await page.getByLabel("Text").fill("# Engine\nIt needs steel gears.\n\nDue in May.\n");
  await phone.button("Save").tap();
  await expect(page.locator(".markdown")).toContainText(/steel gears.*June/);

  await phone.go("#/memory");
  await page.getByRole("searchbox").fill("living in LISBON");
  await page.keyboard.press("Enter");
  await expect(page.locator(".snippet").first()).toContainText("Lives in Lisbon");
  await phone.look("memory-search");

  await phone.go("#/memory");
  await phone.link("What has changed").tap();
  await phone.button(/Note a code/).tap();
  await expect(page.locator(".patch")).toContainText("+Her door code");
  await phone.look("memory-change");
  await phone.button("Undo this change").tap();
  await expect(phone.button(/Undo “Note a code”/)).toBeVisible();
  expect(await text("ada")).not.toContain("door code");
  await phone.look("memory-changes");

  await phone.go("#/memory");
  await phone.button("Forget something for good").tap();
  await page.getByLabel("Texts").fill("48151623");
  await phone.button("Show what will change").tap();
  await expect(page.getByText("code is 48151623")).toBeVisible();
  await phone.look("memory-forget");
  await phone.button("Forget").tap();
  await expect(page.getByText(/places? changed/)).toBeVisible();
  const { id } = (await api("GET", "/api/v1/memory/commits")).find(
    ({ subject }) => subject === "Note a code",
  );
  expect((await api("GET", `/api/v1/memory/commits/${id}`))[0].patch).toContain(
    "code is [forgotten].",
  );
  await phone.button("Close").tap();

  await phone.button("New note").tap();
  await page.getByLabel("Path").fill("workstreams/active/move house");
  await phone.button("Save").tap();
  await expect(page.getByRole("heading", { name: "move house" })).toBeVisible();
  expect(await text("move house")).toContain("status: active");
});

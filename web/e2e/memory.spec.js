// Reading, searching, editing, undoing and forgetting what an agent has noted.

import { api, cli, expect, test } from "./phone.js";

/** A script that commits two notes, and then adds a door code to one of them. */
const WRITE_NOTES = String.raw`cd /memory
    printf '# Ada\nLives in Lisbon. Works on [[engine|the engine]].\n<img src=x onerror=alert(1)> [x](javascript:alert(1))\n' >entities/people/ada.md
    printf '# Engine\nIt needs brass gears.\n\nDue in May.\n' >entities/projects/engine.md
    git add . && git commit -qm 'Meet Ada'
    echo 'Her door code is 48151623.' >>entities/people/ada.md && git commit -qam 'Note a code'`;

async function noteText(path) {
  const note = await api("GET", `/api/v1/memory/note?path=${path}`);
  return note.text;
}

/** Changes the engine's due date through the API, as another writer would. */
async function postponeEngine() {
  const { commit } = await api("GET", "/api/v1/memory/note?path=engine");
  const text = await noteText("engine");
  await api("PUT", "/api/v1/memory/note?path=entities/projects/engine.md", {
    text: text.replace("May", "June"),
    base: commit,
  });
}

/** Returns the patch of the first file in the commit with this subject. */
async function patchOf(subject) {
  const commits = await api("GET", "/api/v1/memory/commits");
  const { id } = commits.find((commit) => commit.subject === subject);
  const [change] = await api("GET", `/api/v1/memory/commits/${id}`);
  return change.patch;
}

test("an agent's notes", async ({ pairedDevice }) => {
  await cli("run", "--memory", "--", "sh", "-c", WRITE_NOTES);
  await cli("agent", "create", "helper", "--harness", "shell", "--memory");
  const phone = await pairedDevice();
  const { page } = phone;

  await test.step("the memory's folders are listed", async () => {
    await phone.link("Memory").tap();
    await expect(phone.link("entities")).toBeVisible();
    await phone.look("memory");
  });

  await test.step("a note's markup stays text", async () => {
    for (const name of ["entities", "people", "ada.md"]) {
      await phone.link(name).tap();
    }
    await expect(page.getByText("<img src=x")).toBeVisible();
    await expect(page.locator(".markdown a")).toHaveCount(1);
  });

  await test.step("a linked note links back", async () => {
    await phone.link("the engine").tap();
    await expect(phone.link("ada")).toBeVisible();
    await phone.look("memory-note");
  });

  await test.step("an edit is merged with one that was made meanwhile", async () => {
    await phone.button("Edit").tap();
    await phone.look("memory-edit");
    await postponeEngine();
    await page.getByLabel("Text").fill("# Engine\nIt needs steel gears.\n\nDue in May.\n");
    await phone.button("Save").tap();
    await expect(page.locator(".markdown")).toContainText(/steel gears.*June/);
  });

  await test.step("a search finds other forms of its words", async () => {
    await phone.go("#/memory");
    await page.getByRole("searchbox").fill("living in LISBON");
    await page.keyboard.press("Enter");
    await expect(page.locator(".snippet").first()).toContainText("Lives in Lisbon");
    await phone.look("memory-search");
  });

  await test.step("a change shows its diff", async () => {
    await phone.go("#/memory");
    await phone.link("What has changed").tap();
    await phone.button(/Note a code/).tap();
    await expect(page.locator(".patch")).toContainText("+Her door code");
    await phone.look("memory-change");
  });

  await test.step("a change is undone", async () => {
    await phone.button("Undo this change").tap();
    await expect(phone.button(/Undo “Note a code”/)).toBeVisible();
    expect(await noteText("ada")).not.toContain("door code");
    await phone.look("memory-changes");
  });

  await test.step("forgetting first shows what will change", async () => {
    await phone.go("#/memory");
    await phone.button("Forget something for good").tap();
    await page.getByLabel("Texts").fill("48151623");
    await phone.button("Show what will change").tap();
    await expect(page.getByText("code is 48151623")).toBeVisible();
    await phone.look("memory-forget");
  });

  await test.step("a forgotten text is gone from the history", async () => {
    await phone.button("Forget").tap();
    await expect(page.getByText(/places? changed/)).toBeVisible();
    expect(await patchOf("Note a code")).toContain("code is [forgotten].");
    await phone.button("Close").tap();
  });

  await test.step("a new workstream starts with its status", async () => {
    await phone.button("New note").tap();
    await page.getByLabel("Path").fill("workstreams/active/move house");
    await phone.button("Save").tap();
    await expect(page.getByRole("heading", { name: "move house" })).toBeVisible();
    expect(await noteText("move house")).toContain("status: active");
  });
});

// One note: reading it, following its links, and editing it.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { getJson, request } from "../api/http";
import type { Note } from "../api/types";
import { Markdown } from "../chat/Markdown";
import { navigate } from "../state/route";
import { Await, DangerButton, ErrorMessage, TopBar } from "../ui/components";
import { Confirm } from "../ui/dialogs";
import { escapeInvisible } from "../ui/format";
import { Field, Submit } from "../ui/forms";
import { useAction, useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { folderOf, memoryLink, memoryPath, memoryRoute, noteName } from "./api";
import { Forget } from "./Forget";

const CONFLICT_MARKERS = /^<{7} [^]*^>{7} /m;

function NoteEditor({ note, onClose }: { note: Note; onClose: () => void }): VNode {
  const action = useAction();
  const save = action.submit(async (_, form) => {
    // A textarea's value has only LF, but the file keeps the line breaks that it had.
    const typed = form.querySelector("textarea")?.value ?? note.text;
    const text = note.text.includes("\r\n") ? typed.replaceAll("\n", "\r\n") : typed;
    await request("PUT", memoryPath("/note", { path: note.path }), { text, base: note.commit });
    onClose();
  });
  return (
    <form class="stack" onSubmit={save}>
      <Field label="Text" hint="What an agent changes meanwhile is merged with this.">
        <textarea rows={16} defaultValue={note.text} />
      </Field>
      <Submit action={action}>Save</Submit>
      <button type="button" class="button" onClick={onClose}>
        Cancel
      </button>
    </form>
  );
}

function NoteText({ note }: { note: Note }): VNode {
  if (!CONFLICT_MARKERS.test(note.text)) return <Markdown text={note.linked} />;
  return (
    <>
      <ErrorMessage error="Two edits have met here, and both are kept. Edit it to settle them." />
      <p class="verbatim">{note.text}</p>
    </>
  );
}

function Backlinks({ note }: { note: Note }): VNode | null {
  if (note.backlinks.length === 0) return null;
  return (
    <>
      <h2>Linked from</h2>
      <div class="group">
        {note.backlinks.map(({ path }) => (
          <a class="line" {...memoryLink(path)}>
            <Icon name="file" />
            <span class="clip">{escapeInvisible(noteName(path))}</span>
          </a>
        ))}
      </div>
    </>
  );
}

function NoteReader({ note, onEdit }: { note: Note; onEdit: () => void }): VNode {
  const { path } = note;
  const [sheet, setSheet] = useState<"delete" | "forget">();
  const closeSheet = (): void => setSheet(undefined);
  // The note's folder may have gone with it, so this goes to the memory's root.
  const leave = (): void => navigate("#/memory");
  const deleteNote = (): Promise<void> =>
    request("DELETE", memoryPath("/note", { path })).then(leave);

  return (
    <>
      <NoteText note={note} />
      <Backlinks note={note} />
      <div class="pair">
        <button type="button" class="button primary" onClick={onEdit}>
          Edit
        </button>
        <a class="button" href={memoryRoute("changes", path)}>
          Its changes
        </a>
      </div>
      <div class="pair">
        <DangerButton onClick={() => setSheet("delete")}>Delete</DangerButton>
        <DangerButton onClick={() => setSheet("forget")}>Forget for good</DangerButton>
      </div>
      {sheet === "forget" && <Forget path={path} onClose={closeSheet} onDone={leave} />}
      {sheet === "delete" && (
        <Confirm
          title={`Delete ${escapeInvisible(noteName(path))}?`}
          verb="Delete"
          onConfirm={deleteNote}
          onClose={closeSheet}
        >
          It stays in history, so this can be undone.
        </Confirm>
      )}
    </>
  );
}

export function NoteScreen({ path }: { path: string }): VNode {
  const note = useLoad(() => getJson<Note>(memoryPath("/note", { path })), [path]);
  const [isEditing, setEditing] = useState(false);
  const closeEditor = (): void => {
    setEditing(false);
    note.reload();
  };

  const folder = folderOf(path);
  return (
    <>
      <TopBar
        title={escapeInvisible(noteName(path))}
        back={memoryRoute("folder", folder)}
        subtitle={<small class="clip">{escapeInvisible(folder)}</small>}
      />
      <div class="page">
        <Await on={note}>
          {(loaded) =>
            isEditing ? (
              <NoteEditor note={loaded} onClose={closeEditor} />
            ) : (
              <NoteReader note={loaded} onEdit={() => setEditing(true)} />
            )
          }
        </Await>
      </div>
    </>
  );
}

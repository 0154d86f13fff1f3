// One note: reading it, following its links, and editing it.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { get, request } from "../api/http";
import { Markdown } from "../chat/Markdown";
import { go } from "../state/route";
import { revealed } from "../ui/format";
import { useAction, useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { Await, Bar, Confirm, Field, Problem, Submit } from "../ui/components";
import { type Note, folderOf, linkTo, memoryPath, nameOf, placeOf } from "./api";
import { Forget } from "./Forget";

function Editor({ note, onClose }: { note: Note; onClose: () => void }): VNode {
  const action = useAction();
  const submit = action.submit(async (_, form) => {
    // A field has only LF, and the file keeps the line breaks that it had.
    const typed = form.querySelector("textarea")?.value ?? note.text;
    const text = note.text.includes("\r\n") ? typed.replaceAll("\n", "\r\n") : typed;
    await request("PUT", memoryPath("/note", { path: note.path }), {
      text,
      base: note.commit,
    }).then(onClose);
  });
  return (
    <form class="stack" onSubmit={submit}>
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

function Reader({ note, onEdit }: { note: Note; onEdit: () => void }): VNode {
  const [[asking, ask], { path }] = [useState<"delete" | "forget">(), note];
  const hasConflict = /^<{7} [^]*^>{7} /m.test(note.text);
  // Its folder may have gone with it.
  const leave = (): void => go("#/memory");
  return (
    <>
      <Problem
        error={
          hasConflict
            ? "Two edits have met here, and both are kept. Edit it to settle them."
            : undefined
        }
      />
      {hasConflict ? <p class="verbatim">{note.text}</p> : <Markdown text={note.linked} />}
      {note.backlinks.length > 0 && (
        <>
          <h2>Linked from</h2>
          <div class="group">
            {note.backlinks.map((from) => (
              <a class="line" {...linkTo(from.path)}>
                <Icon name="file" />
                <span class="clip">{revealed(nameOf(from.path))}</span>
              </a>
            ))}
          </div>
        </>
      )}
      <div class="pair">
        <button type="button" class="button primary" onClick={onEdit}>
          Edit
        </button>
        <a class="button" href={placeOf("changes", path)}>
          Its changes
        </a>
      </div>
      <div class="pair">
        <button type="button" class="button danger-text" onClick={() => ask("delete")}>
          Delete
        </button>
        <button type="button" class="button danger-text" onClick={() => ask("forget")}>
          Forget for good
        </button>
      </div>
      {asking === "forget" && <Forget path={path} onClose={() => ask(undefined)} onDone={leave} />}
      {asking === "delete" && (
        <Confirm
          title={`Delete ${revealed(nameOf(path))}?`}
          verb="Delete"
          work={() => request("DELETE", memoryPath("/note", { path })).then(leave)}
          onClose={() => ask(undefined)}
        >
          It stays in history, so this can be undone.
        </Confirm>
      )}
    </>
  );
}

export function NoteScreen({ path }: { path: string }): VNode {
  const [note, [editing, edit]] = [
    useLoad(() => get<Note>(memoryPath("/note", { path })), [path]),
    useState(false),
  ];
  const close = (): void => {
    edit(false);
    note.reload();
  };
  return (
    <>
      <Bar
        title={revealed(nameOf(path))}
        back={placeOf("folder", folderOf(path))}
        below={<small class="clip">{revealed(folderOf(path))}</small>}
      />
      <div class="page">
        <Await on={note}>
          {(one) =>
            editing ? (
              <Editor note={one} onClose={close} />
            ) : (
              <Reader note={one} onEdit={() => edit(true)} />
            )
          }
        </Await>
      </div>
    </>
  );
}

// The vault's items, whose secrets go in and never come out.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { UNHURRIED, call, get, request } from "../api/http";
import { listOf } from "../ui/format";
import { useAction, useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { Await, Bar, Confirm, Field, Sheet, Submit, VERBATIM } from "../ui/components";
import { ITEMS, type Item, type Kind } from "./api";
import { Fields, entered } from "./vaultFields";

const MAX_SHOWN = 100;

type Draft = Partial<Item> & { kind: Kind };

interface Imported {
  added: number;
  replaced: number;
  unchanged: number;
  problems: { row: number; cause: string }[];
  unused_columns: { name: string; rows: number; first_row: number }[];
  complete: boolean;
}

function Editor({
  item: { id, kind, name, origins },
  onClose,
}: {
  item: Draft;
  onClose: () => void;
}): VNode {
  const [action, [deleting, setDeleting], path] = [
    useAction(),
    useState(false),
    id ? `${ITEMS}/${id}` : ITEMS,
  ];
  if (deleting) {
    return (
      <Confirm
        title={`Delete ${name ?? ""}?`}
        verb="Delete"
        work={() => request("DELETE", path)}
        onClose={onClose}
      >
        Browsers that are signed in with it stay so.
      </Confirm>
    );
  }
  const save = action.submit(async (field, form) => {
    const urls = kind === "login" ? listOf(field("urls")) : undefined;
    await request(id ? "PATCH" : "POST", path, {
      kind,
      name: field("name"),
      urls,
      fields: entered(kind, form),
    });
    onClose();
  });
  return (
    <Sheet title={name ?? `New ${kind}`} onClose={onClose}>
      <form class="stack" onSubmit={save}>
        {kind === "login" && (
          <Field label="Sites" hint="It is typed only at these.">
            <input
              name="urls"
              required
              defaultValue={origins?.join(", ")}
              placeholder="shop.example"
              {...VERBATIM}
            />
          </Field>
        )}
        <Fields kind={kind} isChange={!!id} />
        <Field label="Title (optional)">
          <input name="name" defaultValue={name} />
        </Field>
        <Submit action={action}>Save</Submit>
      </form>
      {id && (
        <button type="button" class="button danger-text" onClick={() => setDeleting(true)}>
          Delete {kind}
        </button>
      )}
    </Sheet>
  );
}

function ImportReport({ done }: { done: Imported }): VNode {
  const [showsAll, setShowsAll] = useState(false);
  const columns = done.unused_columns.map(({ name, rows, first_row }) => {
    const others = rows > 1 ? ` and ${rows - 1} more` : "";
    return `Not imported: “${name}”, which has data in row ${first_row}${others}.`;
  });
  const leftOut = [...columns, ...done.problems.map(({ row, cause }) => `Row ${row}: ${cause}.`)];
  const shown = showsAll ? leftOut : leftOut.slice(0, MAX_SHOWN);
  return (
    <div class="stack" role="status">
      <p>
        {done.added} added, {done.replaced} changed, {done.unchanged} there already.
      </p>
      {done.complete && (
        <p>
          The vault has all that is in the file. The file holds passwords in the clear, so delete
          it.
        </p>
      )}
      {leftOut.length > 0 && (
        <p>
          The file has data that the vault does not. Keep it somewhere safe, since it holds
          passwords in the clear.
        </p>
      )}
      {shown.map((text) => (
        <small key={text} class="wrap">
          {text}
        </small>
      ))}
      {shown.length < leftOut.length && (
        <button type="button" class="button" onClick={() => setShowsAll(true)}>
          Show {leftOut.length - shown.length} more
        </button>
      )}
    </div>
  );
}

function Import({ onClose }: { onClose: () => void }): VNode {
  const [action, [done, setDone]] = [useAction(), useState<Imported>()];
  const send = action.submit(async (field, form) => {
    const path = `/api/v1/vault/import?replace=${field("known") === "replace"}`;
    setDone(await call<Imported>("POST", path, new FormData(form).get("file"), UNHURRIED));
  });
  return (
    <Sheet title="Import logins" onClose={onClose}>
      {done ? (
        <ImportReport done={done} />
      ) : (
        <form class="stack" onSubmit={send}>
          <Field label="File" hint="A CSV export from a password manager or a browser.">
            <input name="file" type="file" required />
          </Field>
          <Field label="If the vault has another password">
            <select name="known">
              <option value="keep">Keep the vault’s</option>
              <option value="replace">Take the file’s</option>
            </select>
          </Field>
          <Submit action={action}>Import</Submit>
        </form>
      )}
    </Sheet>
  );
}

export function Vault(): VNode {
  const items = useLoad(() => get<Item[]>(ITEMS), []);
  const [[open, setOpen], [search, setSearch]] = [useState<Draft | "import">(), useState("")];
  const close = (): void => {
    setOpen(undefined);
    items.reload();
  };
  const fits = ({ name, summary, origins }: Item): boolean =>
    [name, summary, ...origins].join(" ").toLowerCase().includes(search.trim().toLowerCase());
  return (
    <>
      <Bar title="Vault" back="#/settings" />
      <div class="page">
        <p class="note">
          These are typed into pages for your agents, who never see a password or a card’s number.
        </p>
        <div class="group">
          {(["login", "card", "address"] as const).map((kind) => (
            <button type="button" class="line action" onClick={() => setOpen({ kind })}>
              <Icon name="plus" />
              New {kind}
            </button>
          ))}
          <button type="button" class="line action" onClick={() => setOpen("import")}>
            <Icon name="up" />
            Import logins
          </button>
        </div>
        <Await on={items}>
          {(all) => (
            <>
              {all.length > 10 && (
                <Field label="Search">
                  <input
                    type="search"
                    {...VERBATIM}
                    onInput={(event) => setSearch(event.currentTarget.value)}
                  />
                </Field>
              )}
              <div class="group">
                {all
                  .filter(fits)
                  .slice(0, MAX_SHOWN)
                  .map((item) => (
                    <button
                      key={item.id}
                      type="button"
                      class="line tall"
                      onClick={() => setOpen(item)}
                    >
                      <span class="two-lines">
                        <span class="clip">{item.name}</span>
                        <small class="clip">
                          {[item.summary, ...item.origins].filter(Boolean).join(" · ")}
                        </small>
                      </span>
                      <Icon name="next" />
                    </button>
                  ))}
              </div>
              {all.filter(fits).length > MAX_SHOWN && <p class="note">Search to see the others.</p>}
            </>
          )}
        </Await>
        {open === "import" ? (
          <Import onClose={close} />
        ) : (
          open && <Editor item={open} onClose={close} />
        )}
      </div>
    </>
  );
}

// Lists and edits the vault's items. Their secrets go to the server and never come back.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { getJson, request } from "../api/http";
import type { VaultItem, VaultItemKind } from "../api/types";
import { Await, DangerButton, TopBar } from "../ui/components";
import { Confirm, Sheet } from "../ui/dialogs";
import { joinDetails, splitList } from "../ui/format";
import { Field, NO_AUTOCORRECT, Submit } from "../ui/forms";
import { useAction, useLoad } from "../ui/hooks";
import { ActionRow, ItemRow } from "../ui/rows";
import { VAULT_PATH } from "./api";
import { readVaultFields, VaultFields } from "./vaultFields";
import { VaultImport } from "./VaultImport";

const ITEMS_PATH = `${VAULT_PATH}/items`;
const STORED_KINDS: VaultItemKind[] = ["login", "card", "address"];
const MAX_ITEMS_SHOWN = 100;
const MAX_ITEMS_WITHOUT_SEARCH = 10;

/** An item that is being edited. A new one has only its kind. */
type Draft = Partial<VaultItem> & { kind: VaultItemKind };

function ItemEditor({ item, onClose }: { item: Draft; onClose: () => void }): VNode {
  const { id, kind, name, origins } = item;
  const action = useAction();
  const [isDeleting, setDeleting] = useState(false);
  const path = id ? `${ITEMS_PATH}/${id}` : ITEMS_PATH;

  if (isDeleting) {
    return (
      <Confirm
        title={`Delete ${name ?? ""}?`}
        verb="Delete"
        onConfirm={() => request("DELETE", path)}
        onClose={onClose}
      >
        Browsers that are signed in with it stay so.
      </Confirm>
    );
  }

  const save = action.submit(async (field, form) => {
    await request(id ? "PATCH" : "POST", path, {
      kind,
      name: field("name"),
      urls: kind === "login" ? splitList(field("urls")) : undefined,
      fields: readVaultFields(kind, form),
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
              {...NO_AUTOCORRECT}
            />
          </Field>
        )}
        <VaultFields kind={kind} isUpdate={Boolean(id)} />
        <Field label="Title (optional)">
          <input name="name" defaultValue={name} />
        </Field>
        <Submit action={action}>Save</Submit>
      </form>
      {id && <DangerButton onClick={() => setDeleting(true)}>Delete {kind}</DangerButton>}
    </Sheet>
  );
}

function matchesSearch({ name, summary, origins }: VaultItem, search: string): boolean {
  const text = [name, summary, ...origins].join(" ").toLowerCase();
  return text.includes(search.trim().toLowerCase());
}

export function Vault(): VNode {
  const items = useLoad(() => getJson<VaultItem[]>(ITEMS_PATH), []);
  const [sheet, setSheet] = useState<Draft | "import">();
  const [search, setSearch] = useState("");
  const close = (): void => {
    setSheet(undefined);
    items.reload();
  };

  const renderItems = (all: VaultItem[]): VNode => {
    const matches = all.filter((item) => matchesSearch(item, search));
    return (
      <>
        {all.length > MAX_ITEMS_WITHOUT_SEARCH && (
          <Field label="Search">
            <input
              type="search"
              {...NO_AUTOCORRECT}
              onInput={(event) => setSearch(event.currentTarget.value)}
            />
          </Field>
        )}
        <div class="group">
          {matches.slice(0, MAX_ITEMS_SHOWN).map((item) => (
            <ItemRow
              key={item.id}
              title={item.name}
              detail={joinDetails(item.summary, ...item.origins)}
              onClick={() => setSheet(item)}
            />
          ))}
        </div>
        {matches.length > MAX_ITEMS_SHOWN && <p class="note">Search to see the others.</p>}
      </>
    );
  };

  return (
    <>
      <TopBar title="Vault" back="#/settings" />
      <div class="page">
        <p class="note">
          These are typed into pages for your agents, who never see a password or a card’s number.
        </p>
        <div class="group">
          {STORED_KINDS.map((kind) => (
            <ActionRow icon="plus" onClick={() => setSheet({ kind })}>
              New {kind}
            </ActionRow>
          ))}
          <ActionRow icon="up" onClick={() => setSheet("import")}>
            Import logins
          </ActionRow>
        </div>
        <Await on={items}>{renderItems}</Await>
        {sheet === "import" && <VaultImport onClose={close} />}
        {typeof sheet === "object" && <ItemEditor item={sheet} onClose={close} />}
      </div>
    </>
  );
}

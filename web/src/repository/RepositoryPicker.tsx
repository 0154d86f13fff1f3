// The fields of a form that choose a repository and its branch.

import type { VNode } from "preact";
import { useEffect, useState } from "preact/hooks";
import { get } from "../api/http";
import type { Forge, NewCheckout } from "../api/types";
import { useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { Await, Field, Problem, VERBATIM } from "../ui/components";
import { FORGES } from "./Forges";
import { type Detail, ScriptField, repositoryPath, saveScript } from "./setupScript";

/** A forge's name has no slash. */
function split(value: string): NewCheckout {
  const [forge = "", ...name] = value.split("/");
  return { forge, name: name.join("/") };
}

/** What the form's fields say, with the script stored if it was changed. */
export async function pickedIn(field: (name: string) => string): Promise<NewCheckout> {
  const repository = {
    ...split(field("repository") + field("typed")),
    branch: field("branch") || undefined,
  };
  if (field("script") !== field("old-script")) await saveScript(repository, field("script"));
  return repository;
}

function Choices({ forge, onFailure }: { forge: Forge; onFailure: (why: string) => void }): VNode {
  const all = useLoad(
    () => get<{ name: string }[]>(`${FORGES}/${encodeURIComponent(forge.name)}/repositories`),
    [forge],
  );
  useEffect(() => void (all.error && onFailure(all.error)), [all.error]);
  return (
    <optgroup label={all.value || all.error ? forge.name : `${forge.name} (loading)`}>
      {all.value?.map(({ name }) => (
        <option value={`${forge.name}/${name}`}>{name}</option>
      ))}
      <option value={`${forge.name}/`}>Another…</option>
    </optgroup>
  );
}

function Details({ repository }: { repository: string }): VNode {
  return (
    <Await on={useLoad(() => get<Detail>(repositoryPath(split(repository))), [repository])}>
      {({ default_branch: usual, branches, setup }) => (
        <>
          <Field label="Branch">
            <input name="branch" list="branches" placeholder={usual} {...VERBATIM} />
            <datalist id="branches">
              {branches.map((name) => (
                <option value={name} />
              ))}
            </datalist>
          </Field>
          <ScriptField script={setup} />
          <input type="hidden" name="old-script" value={setup} />
        </>
      )}
    </Await>
  );
}

interface PickerProps {
  forges: Forge[];
  onPick: (picked: boolean) => void;
  onConnect: () => void;
}

export function Picker({ forges, onPick, onConnect }: PickerProps): VNode {
  const [[chosen, choose], [typed, type], [failure, fail]] = [
    useState(""),
    useState(""),
    useState<string>(),
  ];
  useEffect(() => fail(undefined), [forges]);
  const isTyped = chosen.endsWith("/");
  if (forges.length === 0) {
    return (
      <button type="button" class="line group action" onClick={onConnect}>
        <Icon name="branch" /> Connect GitHub or another forge
      </button>
    );
  }
  return (
    <>
      <Field label="Repository">
        <select
          name="repository"
          onChange={({ currentTarget: { value } }) => {
            choose(value);
            type("");
            onPick(value !== "");
          }}
        >
          <option value="">None</option>
          {forges.map((forge) => (
            <Choices forge={forge} onFailure={fail} />
          ))}
        </select>
      </Field>
      <Problem error={failure} />
      {isTyped && (
        <Field label="Its name">
          <input
            key={chosen}
            name="typed"
            required
            pattern="[^\/]+\/[^\/]+"
            placeholder="owner/name"
            onBlur={({ currentTarget: input }) =>
              type(input.validity.valid ? input.value.trim() : "")
            }
            {...VERBATIM}
          />
        </Field>
      )}
      {chosen && (!isTyped || typed) && (
        <Details key={chosen + typed} repository={chosen + typed} />
      )}
    </>
  );
}

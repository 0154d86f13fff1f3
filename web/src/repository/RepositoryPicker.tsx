// The fields of a form that choose a repository and its branch.
//
// A choice is written `FORGE/OWNER/NAME`. The choice `FORGE/` means that the user types the rest.

import type { VNode } from "preact";
import { useEffect, useState } from "preact/hooks";
import { getJson } from "../api/http";
import type { Forge, NewCheckout, Repository, RepositoryDetail } from "../api/types";
import { Await, ErrorMessage } from "../ui/components";
import { Field, NO_AUTOCORRECT } from "../ui/forms";
import { type FieldReader, useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { forgePath, repositoryPath } from "./api";
import { saveSetupScript, SetupScriptField } from "./setupScript";

function parseChoice(choice: string): NewCheckout {
  // A forge's name has no slash.
  const [forge = "", ...name] = choice.split("/");
  return { forge, name: name.join("/") };
}

/** Returns the checkout that the fields describe, and saves its set-up script if changed. */
export async function prepareCheckout(field: FieldReader): Promise<NewCheckout> {
  const repository = parseChoice(field("repository") + field("typed"));
  const checkout = { ...repository, branch: field("branch") || undefined };
  const script = field("script");
  if (script !== field("old-script")) await saveSetupScript(checkout, script);
  return checkout;
}

interface ForgeOptionsProps {
  forge: Forge;
  onError: (error: string) => void;
}

function ForgeOptions({ forge, onError }: ForgeOptionsProps): VNode {
  const path = `${forgePath(forge.name)}/repositories`;
  const { value: repositories, error } = useLoad(() => getJson<Repository[]>(path), [forge]);
  useEffect(() => {
    if (error) onError(error);
  }, [error]);

  const isLoading = !repositories && !error;
  return (
    <optgroup label={isLoading ? `${forge.name} (loading)` : forge.name}>
      {repositories?.map(({ name }) => (
        <option value={`${forge.name}/${name}`}>{name}</option>
      ))}
      <option value={`${forge.name}/`}>Another…</option>
    </optgroup>
  );
}

function CheckoutFields({ choice }: { choice: string }): VNode {
  const path = repositoryPath(parseChoice(choice));
  const repository = useLoad(() => getJson<RepositoryDetail>(path), [path]);
  return (
    <Await on={repository}>
      {({ default_branch, branches, setup }) => (
        <>
          <Field label="Branch">
            <input name="branch" list="branches" placeholder={default_branch} {...NO_AUTOCORRECT} />
            <datalist id="branches">
              {branches.map((name) => (
                <option value={name} />
              ))}
            </datalist>
          </Field>
          <SetupScriptField script={setup} />
          <input type="hidden" name="old-script" value={setup} />
        </>
      )}
    </Await>
  );
}

interface RepositoryPickerProps {
  forges: Forge[];
  onChange: (hasRepository: boolean) => void;
  onConnectForge: () => void;
}

export function RepositoryPicker({
  forges,
  onChange,
  onConnectForge,
}: RepositoryPickerProps): VNode {
  const [selected, setSelected] = useState("");
  const [typedName, setTypedName] = useState("");
  const [error, setError] = useState<string>();
  useEffect(() => setError(undefined), [forges]);

  if (forges.length === 0) {
    return (
      <button type="button" class="line group action" onClick={onConnectForge}>
        <Icon name="branch" /> Connect GitHub or another forge
      </button>
    );
  }

  const select = (value: string): void => {
    setSelected(value);
    setTypedName("");
    onChange(value !== "");
  };
  const acceptTypedName = (input: HTMLInputElement): void =>
    setTypedName(input.validity.valid ? input.value.trim() : "");

  const needsName = selected.endsWith("/");
  const isComplete = needsName ? typedName !== "" : selected !== "";
  const choice = selected + typedName;
  return (
    <>
      <Field label="Repository">
        <select name="repository" onChange={(event) => select(event.currentTarget.value)}>
          <option value="">None</option>
          {forges.map((forge) => (
            <ForgeOptions forge={forge} onError={setError} />
          ))}
        </select>
      </Field>
      <ErrorMessage error={error} />
      {needsName && (
        <Field label="Its name">
          <input
            key={selected}
            name="typed"
            required
            pattern="[^\/]+\/[^\/]+"
            placeholder="owner/name"
            onBlur={(event) => acceptTypedName(event.currentTarget)}
            {...NO_AUTOCORRECT}
          />
        </Field>
      )}
      {isComplete && <CheckoutFields key={choice} choice={choice} />}
    </>
  );
}

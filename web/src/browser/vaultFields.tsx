// The fields of each kind of vault item, for the vault's own forms and for a link's.

import type { VNode } from "preact";
import type { VaultItemKind } from "../api/types";
import { Field, NO_AUTOCORRECT } from "../ui/forms";

/** A field's label and hint. All else is an attribute of its input. */
interface FieldSpec {
  name: string;
  label: string;
  hint?: string;
  required?: boolean;
  type?: "password" | "tel" | "email";
  inputMode?: "numeric";
  placeholder?: string;
  autocomplete?: string;
  class?: string;
}

const FIELDS: Record<VaultItemKind, FieldSpec[]> = {
  // A login's fields have no `autocomplete`, or the phone's password manager would take the login
  // for this server's.
  login: [
    { name: "username", label: "User name or email" },
    { name: "password", label: "Password", type: "password" },
    {
      name: "totp",
      label: "Authenticator key (optional)",
      hint: "The text behind the site’s QR code for two-step sign-in.",
      type: "password",
    },
  ],
  card: [
    {
      name: "number",
      label: "Card number",
      inputMode: "numeric",
      required: true,
      autocomplete: "cc-number",
    },
    {
      name: "expiry",
      label: "Expiry",
      required: true,
      placeholder: "MM/YY",
      autocomplete: "cc-exp",
    },
    {
      name: "cvc",
      label: "Security code",
      inputMode: "numeric",
      type: "password",
      autocomplete: "cc-csc",
    },
    { name: "holder", label: "Name on the card", autocomplete: "cc-name" },
  ],
  address: [
    { name: "full_name", label: "Full name", autocomplete: "name" },
    { name: "company", label: "Company", autocomplete: "organization" },
    { name: "street", label: "Street and number", required: true, autocomplete: "address-line1" },
    { name: "street2", label: "Second line", autocomplete: "address-line2" },
    { name: "city", label: "City", autocomplete: "address-level2" },
    { name: "region", label: "State or region", autocomplete: "address-level1" },
    { name: "postal_code", label: "Postal code", autocomplete: "postal-code" },
    { name: "country", label: "Country", autocomplete: "country-name" },
    { name: "phone", label: "Phone", type: "tel", autocomplete: "tel" },
    { name: "email", label: "Email", type: "email", autocomplete: "email" },
  ],
  code: [
    {
      name: "code",
      label: "Code",
      required: true,
      class: "code-input",
      autocomplete: "one-time-code",
    },
  ],
};

interface VaultFieldsProps {
  kind: VaultItemKind;
  /** Whether the item exists already, in which case no field is required. */
  isUpdate: boolean;
}

export function VaultFields({ kind, isUpdate }: VaultFieldsProps): VNode {
  return (
    <>
      {isUpdate && <p class="note">What you leave empty stays as it is.</p>}
      {FIELDS[kind].map(({ name, label, hint, required = false, ...attributes }) => (
        <Field key={name} label={label} hint={hint}>
          <input name={name} {...NO_AUTOCORRECT} {...attributes} required={required && !isUpdate} />
        </Field>
      ))}
    </>
  );
}

/** Returns the fields that are filled in. They are not trimmed, since a password's spaces count. */
export function readVaultFields(
  kind: VaultItemKind,
  form: HTMLFormElement,
): Record<string, string> {
  const data = new FormData(form);
  const values: Record<string, string> = {};
  for (const { name } of FIELDS[kind]) {
    const value = data.get(name) as string;
    if (value) values[name] = value;
  }
  return values;
}

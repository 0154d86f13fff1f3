// The fields of each kind of item, for the vault's own forms and for a link's.

import type { JSX, VNode } from "preact";
import { Field, VERBATIM } from "../ui/components";
import type { Kind } from "./api";

type Spec = [
  name: string,
  label: string,
  attributes: JSX.InputHTMLAttributes<HTMLInputElement>,
  hint?: string,
];

const DIGITS = { inputMode: "numeric" } as const;

// A login's are not offered to the phone's password manager, which would take them for this server's.
const FIELDS: Record<Kind, Spec[]> = {
  login: [
    ["username", "User name or email", {}],
    ["password", "Password", { type: "password" }],
    [
      "totp",
      "Authenticator key (optional)",
      { type: "password" },
      "The text behind the site’s QR code for two-step sign-in.",
    ],
  ],
  card: [
    ["number", "Card number", { ...DIGITS, required: true, autocomplete: "cc-number" }],
    ["expiry", "Expiry", { required: true, placeholder: "MM/YY", autocomplete: "cc-exp" }],
    ["cvc", "Security code", { ...DIGITS, type: "password", autocomplete: "cc-csc" }],
    ["holder", "Name on the card", { autocomplete: "cc-name" }],
  ],
  address: [
    ["full_name", "Full name", { autocomplete: "name" }],
    ["company", "Company", { autocomplete: "organization" }],
    ["street", "Street and number", { required: true, autocomplete: "address-line1" }],
    ["street2", "Second line", { autocomplete: "address-line2" }],
    ["city", "City", { autocomplete: "address-level2" }],
    ["region", "State or region", { autocomplete: "address-level1" }],
    ["postal_code", "Postal code", { autocomplete: "postal-code" }],
    ["country", "Country", { autocomplete: "country-name" }],
    ["phone", "Phone", { type: "tel", autocomplete: "tel" }],
    ["email", "Email", { type: "email", autocomplete: "email" }],
  ],
  code: [["code", "Code", { required: true, class: "code-input", autocomplete: "one-time-code" }]],
};

export function Fields({ kind, isChange }: { kind: Kind; isChange: boolean }): VNode {
  return (
    <>
      {isChange && <p class="note">What you leave empty stays as it is.</p>}
      {FIELDS[kind].map(([name, label, attributes, hint]) => (
        <Field key={name} label={label} hint={hint}>
          <input
            name={name}
            {...VERBATIM}
            {...attributes}
            required={!isChange && !!attributes.required}
          />
        </Field>
      ))}
    </>
  );
}

/** Those that are not empty, untrimmed: a password's spaces count. */
export function entered(kind: Kind, form: HTMLFormElement): Record<string, string> {
  const all = new FormData(form);
  return Object.fromEntries(
    FIELDS[kind].map(([name]) => [name, all.get(name) as string]).filter(([, value]) => value),
  ) as Record<string, string>;
}

// The components that every screen is made of: its top bar, buttons, and states of waiting.

import type { ComponentChildren, VNode } from "preact";
import { useEffect, useRef } from "preact/hooks";
import { asSentence } from "../api/http";
import { online } from "../state/inbox";
import { session } from "../state/session";
import type { Loaded } from "./hooks";
import { Icon, type IconName, Spinner } from "./Icon";

interface TopBarProps {
  title: string;
  /** The route that the back button leads to. */
  back?: string;
  subtitle?: ComponentChildren;
  children?: ComponentChildren;
}

/** The top of a screen. Its heading takes the focus, so that screen readers announce the screen. */
export function TopBar({ title, back, subtitle, children }: TopBarProps): VNode {
  const heading = useRef<HTMLHeadingElement>(null);
  useEffect(() => {
    const isTyping = document.activeElement?.tagName === "TEXTAREA";
    if (back && !isTyping) heading.current?.focus();
  }, []);

  return (
    <>
      <header class="bar">
        {back && <IconLink icon="back" label="Back" href={back} />}
        <div class="bar-text">
          <h1 ref={heading} tabIndex={-1}>
            {title}
          </h1>
          {subtitle}
        </div>
        {children}
      </header>
      <div role="status" class="offline">
        {!online.value && <p>Offline. Messages are sent when the server is back.</p>}
      </div>
    </>
  );
}

interface IconLinkProps {
  icon: IconName;
  label: string;
  href: string;
}

export function IconLink({ icon, label, href }: IconLinkProps): VNode {
  return (
    <a class={`round round-${icon}`} href={href} aria-label={label} title={label}>
      <Icon name={icon} />
    </a>
  );
}

interface IconButtonProps {
  icon: IconName;
  label: string;
  onClick: () => void;
}

export function IconButton({ icon, label, onClick }: IconButtonProps): VNode {
  return (
    <button
      type="button"
      class={`round round-${icon}`}
      aria-label={label}
      title={label}
      onClick={onClick}
    >
      <Icon name={icon} />
    </button>
  );
}

interface DangerButtonProps {
  onClick: () => void;
  children: ComponentChildren;
}

/** A button that leads to deleting something. */
export function DangerButton({ onClick, children }: DangerButtonProps): VNode {
  return (
    <button type="button" class="button danger-text" onClick={onClick}>
      {children}
    </button>
  );
}

/** Shows an error, if there is one. Text between backticks is shown as code. */
export function ErrorMessage({ error }: { error?: string | null }): VNode | null {
  if (!error) return null;
  const parts = error.split("`").map((part, index) => (index % 2 ? <code>{part}</code> : part));
  return (
    <p class="problem" role="alert">
      <Icon name="alert" />
      <span>{parts}</span>
    </p>
  );
}

export function CertificateProblem(): VNode {
  const problem = session.value?.certificate_problem;
  return <ErrorMessage error={problem && asSentence(problem)} />;
}

interface EmptyStateProps {
  /** Without an icon, the app's logo is shown. */
  icon?: IconName;
  title: string;
  children?: ComponentChildren;
}

export function EmptyState({ icon, title, children }: EmptyStateProps): VNode {
  return (
    <div class="empty">
      {icon ? <Icon name={icon} /> : <img class="logo" src="/icon.svg" alt="" />}
      <h2>{title}</h2>
      {children}
    </div>
  );
}

export function Loading({ children = "Loading…" }: { children?: string }): VNode {
  return (
    <p class="waiting" role="status">
      <Spinner />
      {children}
    </p>
  );
}

interface AwaitProps<T> {
  on: Loaded<T>;
  children: (value: T) => ComponentChildren;
}

/** Renders a value once it has loaded. Until then it shows a spinner, or the error and a retry. */
export function Await<T>({ on, children }: AwaitProps<T>): VNode {
  if (on.value !== undefined) return <>{children(on.value)}</>;
  if (!on.error) return <Loading />;
  return (
    <div class="stack">
      <ErrorMessage error={on.error} />
      <button type="button" class="button" onClick={on.reload}>
        Try again
      </button>
    </div>
  );
}

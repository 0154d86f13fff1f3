//! A type for each kind of id, so that one cannot be passed for another.
//!
//! An id is stored, sent and printed as a plain string. It dereferences to `str`, and is made
//! from a string only by an explicit `from` or `into`, at the edges where text arrives.

/// Declares an id type. With a prefix, it also has `generate`, which makes a random id.
macro_rules! id_type {
    ($(#[$doc:meta])* $name:ident $(, $prefix:literal)?) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        #[serde(transparent)]
        pub struct $name(String);

        impl $name {
            $(
                /// Makes a new random id.
                pub fn generate() -> Self {
                    Self(crate::new_id($prefix))
                }
            )?

            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl std::ops::Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl std::borrow::Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl AsRef<std::path::Path> for $name {
            fn as_ref(&self) -> &std::path::Path {
                self.0.as_ref()
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(&self.0, formatter)
            }
        }

        // Some stored ids are hashes of this form, so it must stay that of a string.
        impl std::fmt::Debug for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Debug::fmt(&self.0, formatter)
            }
        }

        impl PartialEq<str> for $name {
            fn eq(&self, other: &str) -> bool {
                self.as_str() == other
            }
        }

        impl PartialEq<&str> for $name {
            fn eq(&self, other: &&str) -> bool {
                self.as_str() == *other
            }
        }

        impl PartialEq<String> for $name {
            fn eq(&self, other: &String) -> bool {
                self.as_str() == other.as_str()
            }
        }

        impl PartialEq<$name> for String {
            fn eq(&self, other: &$name) -> bool {
                *self == other.0
            }
        }

        impl From<String> for $name {
            fn from(text: String) -> Self {
                Self(text)
            }
        }

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.to_owned())
            }
        }

        impl From<$name> for String {
            fn from(id: $name) -> Self {
                id.0
            }
        }

        impl From<&$name> for String {
            fn from(id: &$name) -> Self {
                id.0.clone()
            }
        }

        #[cfg(feature = "sqlx")]
        impl<DB: sqlx::Database> sqlx::Type<DB> for $name
        where
            String: sqlx::Type<DB>,
        {
            fn type_info() -> DB::TypeInfo {
                <String as sqlx::Type<DB>>::type_info()
            }

            fn compatible(info: &DB::TypeInfo) -> bool {
                <String as sqlx::Type<DB>>::compatible(info)
            }
        }

        #[cfg(feature = "sqlx")]
        impl<'q, DB: sqlx::Database> sqlx::Encode<'q, DB> for $name
        where
            String: sqlx::Encode<'q, DB>,
        {
            fn encode_by_ref(
                &self,
                buffer: &mut DB::ArgumentBuffer,
            ) -> Result<sqlx::encode::IsNull, sqlx::error::BoxDynError> {
                self.0.encode_by_ref(buffer)
            }
        }

        #[cfg(feature = "sqlx")]
        impl<'r, DB: sqlx::Database> sqlx::Decode<'r, DB> for $name
        where
            String: sqlx::Decode<'r, DB>,
        {
            fn decode(value: DB::ValueRef<'r>) -> Result<Self, sqlx::error::BoxDynError> {
                <String as sqlx::Decode<'r, DB>>::decode(value).map(Self)
            }
        }
    };
}

id_type!(
    /// A user of this server, who owns sandboxes, chats and secrets.
    UserId,
    'u'
);
id_type!(
    /// One of a user's own customers. The user chooses the id, and it is unique only for them.
    EndUserId
);
id_type!(
    /// A sandbox. One may also have a name, which is a plain string.
    SandboxId,
    's'
);
id_type!(
    /// A snapshot of a sandbox.
    SnapshotId,
    'n'
);
id_type!(
    /// A chat.
    ChatId,
    'c'
);
id_type!(
    /// A question that waits for a person's answer.
    ApprovalId,
    'a'
);
id_type!(
    /// A call of a tool. Agents know it as the call's handle.
    CallId,
    'h'
);
id_type!(
    /// A schedule, a webhook or the watch on a pull request.
    TriggerId,
    'g'
);
id_type!(
    /// A paired phone or browser.
    DeviceId,
    'd'
);
id_type!(
    /// A user's key or a paired device. A key's id is derived from its hash, and is no secret.
    CredentialId
);
id_type!(
    /// A hold, which keeps a sandbox awake.
    HoldId,
    'h'
);
id_type!(
    /// A memory. The id is derived from its user and its end user.
    MemoryId
);
id_type!(
    /// A lease on a browser.
    LeaseId,
    'b'
);
id_type!(
    /// A build of a template. The id has the form of a UUID, as at E2B.
    BuildId
);
id_type!(
    /// A link to a preview of a sandbox's port.
    PreviewLinkId,
    'l'
);
id_type!(
    /// A user's secret. One also has a name, which is a plain string.
    SecretId,
    'k'
);
id_type!(
    /// A connection to an MCP server or a mail account. Users know it only by its name.
    ConnectionId,
    'n'
);
id_type!(
    /// An invitation to pair a device.
    InvitationId,
    'i'
);
id_type!(
    /// A piece of unsaved work that a memory keeps as files.
    UnsavedId,
    'w'
);

/// A paired device is a credential under its own id.
impl From<&DeviceId> for CredentialId {
    fn from(device: &DeviceId) -> Self {
        Self::from(device.as_str())
    }
}

//! The macro that turns the rows of the command table into an enum, its specs and the lookup by name.

/// Each row is `Id ["name", "alias", ...] => spec;`.
macro_rules! commands {
    ($($(#[$doc:meta])* $id:ident [$($name:literal),*] => $spec:expr;)*) => {
        /// A row of the command table. All spellings of a command have the same id.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum CommandId {
            $($(#[$doc])* $id,)*
        }

        static SPECS: [Spec; CommandId::ALL.len()] = [$($spec.named(&[$($name),*]),)*];

        impl CommandId {
            /// Every id, each at the index `id as usize`.
            pub const ALL: &[CommandId] = &[$(CommandId::$id,)*];

            pub fn spec(self) -> &'static Spec {
                &SPECS[self as usize]
            }

            fn listed(name: &str) -> Option<CommandId> {
                match name {
                    $($($name => Some(CommandId::$id),)*)*
                    _ => None,
                }
            }
        }
    };
}

pub(super) use commands;

//! Connection strings as operators paste them from their applications' settings.

use anyhow::{Result, anyhow};
use mongodb::options::ConnectionString;

/// These tune an application's own client, and our driver refuses them or some of their values. The
/// proxy has its own limits, and a compressor is only ever an offer.
const IGNORED: [&str; 13] = [
    "compressors",
    "zlibCompressionLevel",
    "timeoutMS",
    "socketTimeoutMS",
    "socketCheckIntervalMS",
    "serverSelectionTryOnce",
    "maxLifeTimeMS",
    "waitQueueMultiple",
    "waitQueueSize",
    "uuidRepresentation",
    "tz_aware",
    "connect",
    "safe",
];

/// An error never quotes a URI that has a password, since a wrong one can put it anywhere.
pub fn parse(uri: &str) -> Result<ConnectionString> {
    // A `?` before the last `@` may be part of a password.
    let start = uri.split_once('?').filter(|(_, options)| !options.contains('@'));
    let (start, options) = start.unwrap_or((uri, ""));
    let is_kept = |option: &&str| {
        !option.is_empty() && !IGNORED.iter().any(|ignored| ignored.eq_ignore_ascii_case(name_of(option)))
    };
    let kept = Vec::from_iter(options.split('&').filter(is_kept));
    let whole = if kept.is_empty() { start.to_owned() } else { format!("{start}?{}", kept.join("&")) };
    ConnectionString::parse(whole).map_err(|error| {
        let is_unknown = |option: &&&str| {
            ConnectionString::parse(format!("mongodb://host/?{option}"))
                .is_err_and(|error| error.kind.to_string().contains("Unsupported option"))
        };
        match kept.iter().find(is_unknown) {
            Some(option) => anyhow!("the option {} is not known; correct or remove it", name_of(option)),
            None if uri.contains('@') => anyhow!(
                "check its options, and percent-encode any of $ : / ? # [ ] @ % in the user and the password"
            ),
            None => anyhow!("{}", error.kind),
        }
    })
}

fn name_of(option: &str) -> &str {
    option.split('=').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_applications_own_options_are_left_out() {
        let pasted = "mongodb://u:p@h/?timeoutMS=5&replicaSet=rs0&SocketTimeoutMS=0&compressors=zstd,zlib&";
        assert_eq!(parse(pasted).unwrap(), parse("mongodb://u:p@h/?replicaSet=rs0").unwrap());
    }

    #[test]
    fn an_unknown_option_is_named_and_a_password_never() {
        let error = |uri| parse(uri).unwrap_err().to_string();
        assert!(error("mongodb://u:p@h/?replicaSte=rs0").contains("replicaSte is not known"));
        assert!(!error("mongodb://u:a?s3cret=1&b@h/").contains("s3cret"));
    }
}

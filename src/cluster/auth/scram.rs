//! Both sides of SCRAM (RFC 5802 and 7677), without I/O.

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use hmac::{Hmac, KeyInit, Mac};
use sha1::Sha1;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::core::wire::Doc;

/// Fewer iterations would let a false server guess the password cheaply from our proof.
const ITERATIONS_MIN: u32 = 4096;
const ITERATIONS_MAX: u32 = 10_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mechanism {
    Sha1,
    Sha256,
}

/// How a password was stretched.
#[derive(Clone, PartialEq)]
pub struct Salting {
    pub mechanism: Mechanism,
    salt: Vec<u8>,
    iterations: u32,
}

/// The keys derived from a password. They can log in wherever it is stored with the same salting.
#[derive(Clone)]
pub struct Keys {
    pub salting: Salting,
    client: Vec<u8>,
    server: Vec<u8>,
}

/// A client's first message.
pub struct Greeting {
    pub user: String,
    header: String,
    bare: String,
    nonce: String,
}

/// The server's side of SCRAM, which the proxy plays toward a client after the client's first message.
pub struct Verifier {
    salting: Salting,
    stored_key: Vec<u8>,
    server_key: Vec<u8>,
    transcript: String,
    /// What the client's last message must start with.
    echo: String,
}

/// The client's side of SCRAM, which the proxy plays toward a shard.
pub struct Prover {
    bare: String,
    nonce: String,
}

impl Mechanism {
    const ALL: [Mechanism; 2] = [Mechanism::Sha1, Mechanism::Sha256];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|mechanism| mechanism.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Sha1 => "SCRAM-SHA-1",
            Self::Sha256 => "SCRAM-SHA-256",
        }
    }

    fn hash(self, bytes: &[u8]) -> Vec<u8> {
        match self {
            Self::Sha1 => Sha1::digest(bytes).to_vec(),
            Self::Sha256 => Sha256::digest(bytes).to_vec(),
        }
    }

    fn sign(self, key: &[u8], text: &str) -> Vec<u8> {
        fn with<M: Mac + KeyInit>(key: &[u8], text: &str) -> Vec<u8> {
            let mac = M::new_from_slice(key).expect("HMAC takes a key of any length");
            mac.chain_update(text).finalize().into_bytes().to_vec()
        }
        match self {
            Self::Sha1 => with::<Hmac<Sha1>>(key, text),
            Self::Sha256 => with::<Hmac<Sha256>>(key, text),
        }
    }
}

impl Salting {
    /// Derives the keys, which is slow by design. Returns `None` if SASLprep rejects the password.
    pub fn derive(&self, user: &str, password: &str) -> Option<Keys> {
        Some(match self.mechanism {
            Mechanism::Sha1 => {
                self.stretch(&format!("{:x}", md5::compute(format!("{user}:mongo:{password}"))))
            }
            Mechanism::Sha256 => self.stretch(&stringprep::saslprep(password).ok()?),
        })
    }

    fn stretch(&self, secret: &str) -> Keys {
        let (Salting { mechanism, salt, iterations }, secret) = (self, secret.as_bytes());
        let salted = match mechanism {
            Mechanism::Sha1 => pbkdf2::pbkdf2_hmac_array::<Sha1, 20>(secret, salt, *iterations).to_vec(),
            Mechanism::Sha256 => pbkdf2::pbkdf2_hmac_array::<Sha256, 32>(secret, salt, *iterations).to_vec(),
        };
        let (client, server) = (mechanism.sign(&salted, "Client Key"), mechanism.sign(&salted, "Server Key"));
        Keys { salting: self.clone(), client, server }
    }
}

impl Greeting {
    pub fn parse(message: &[u8]) -> Option<Greeting> {
        let message = str::from_utf8(message).ok()?;
        let (binding, rest) = message.split_once(',')?;
        let (other, bare) = rest.split_once(',')?;
        let mut fields = bare.split(',');
        let (name, nonce) = (fields.next()?.strip_prefix("n=")?, fields.next()?.strip_prefix("r=")?);
        let is_for_itself = other.is_empty() || other.strip_prefix("a=") == Some(name);
        (matches!(binding, "n" | "y") && is_for_itself && !name.is_empty() && !nonce.is_empty()).then(|| {
            Greeting {
                user: name.replace("=2C", ",").replace("=3D", "="),
                header: format!("{binding},{other},"),
                bare: bare.to_owned(),
                nonce: nonce.to_owned(),
            }
        })
    }

    /// Returns the verifier and the challenge for the client. `credentials` are the user's, as mongod stores
    /// them.
    pub fn challenge(
        &self,
        mechanism: Mechanism,
        credentials: Doc,
        own_nonce: &str,
    ) -> Option<(Verifier, String)> {
        let stored = credentials.doc(mechanism.name())?;
        let bytes = |name| BASE64.decode(stored.str(name)?).ok();
        let iterations = u32::try_from(stored.int("iterationCount")?).ok()?;
        let nonce = format!("{}{own_nonce}", self.nonce);
        let challenge = format!("r={nonce},s={},i={iterations}", stored.str("salt")?);
        let verifier = Verifier {
            salting: Salting { mechanism, salt: bytes("salt")?, iterations },
            stored_key: bytes("storedKey")?,
            server_key: bytes("serverKey")?,
            transcript: format!("{},{challenge}", self.bare),
            echo: format!("c={},r={nonce}", BASE64.encode(&self.header)),
        };
        Some((verifier, challenge))
    }
}

/// Checks a password against the `credentials` that mongod stores for the user. This is slow by design.
pub fn is_password(credentials: Doc, user: &str, password: &str) -> bool {
    let greeting =
        Greeting { user: user.to_owned(), header: String::new(), bare: String::new(), nonce: String::new() };
    let stored =
        Mechanism::ALL.into_iter().rev().find_map(|mechanism| greeting.challenge(mechanism, credentials, ""));
    stored.is_some_and(|(Verifier { salting, stored_key, .. }, _)| {
        salting
            .derive(user, password)
            .is_some_and(|keys| salting.mechanism.hash(&keys.client).ct_eq(&stored_key).into())
    })
}

impl Verifier {
    /// The user's keys and our last message, if the client knows the password.
    pub fn verify(&self, message: &[u8]) -> Option<(Keys, String)> {
        let proof = str::from_utf8(message).ok()?.strip_prefix(&self.echo)?.strip_prefix(",p=")?;
        let (proof, mechanism) = (BASE64.decode(proof).ok()?, self.salting.mechanism);
        let transcript = format!("{},{}", self.transcript, self.echo);
        let client = xor(&proof, &mechanism.sign(&self.stored_key, &transcript));
        let is_right =
            proof.len() == client.len() && bool::from(mechanism.hash(&client).ct_eq(&self.stored_key));
        is_right.then(|| {
            let keys = Keys { salting: self.salting.clone(), client, server: self.server_key.clone() };
            (keys, signature(mechanism, &self.server_key, &transcript))
        })
    }
}

impl Prover {
    pub fn new(user: &str, nonce: String) -> Prover {
        Prover { bare: format!("n={},r={nonce}", user.replace('=', "=3D").replace(',', "=2C")), nonce }
    }

    pub fn greeting(&self) -> String {
        format!("n,,{}", self.bare)
    }

    /// Reads the salting from a challenge. Returns `None` unless that is a valid answer to our greeting.
    pub fn salting(&self, mechanism: Mechanism, challenge: &str) -> Option<Salting> {
        let mut fields = challenge.split(',');
        fields.next()?.strip_prefix("r=")?.strip_prefix(&self.nonce)?;
        let salt = BASE64.decode(fields.next()?.strip_prefix("s=")?).ok()?;
        let iterations = fields.next()?.strip_prefix("i=")?.parse().ok()?;
        (ITERATIONS_MIN..=ITERATIONS_MAX).contains(&iterations).then_some(Salting {
            mechanism,
            salt,
            iterations,
        })
    }

    /// Our proof, and the answer that only a server which knows the password can give.
    pub fn prove(&self, keys: &Keys, challenge: &str) -> (String, String) {
        let mechanism = keys.salting.mechanism;
        let echo = format!("c=biws,{}", challenge.split(',').next().unwrap_or_default());
        let transcript = format!("{},{challenge},{echo}", self.bare);
        let proof = xor(&keys.client, &mechanism.sign(&mechanism.hash(&keys.client), &transcript));
        (format!("{echo},p={}", BASE64.encode(proof)), signature(mechanism, &keys.server, &transcript))
    }
}

pub fn nonce() -> String {
    BASE64.encode(rand::random::<[u8; 24]>())
}

fn signature(mechanism: Mechanism, server_key: &[u8], transcript: &str) -> String {
    format!("v={}", BASE64.encode(mechanism.sign(server_key, transcript)))
}

fn xor(a: &[u8], b: &[u8]) -> Vec<u8> {
    a.iter().zip(b).map(|(a, b)| a ^ b).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::core::wire::DocBuf;

    /// The example exchanges of the two RFCs: nonces, salt, proof and signature.
    const EXAMPLES: [(Mechanism, [&str; 5]); 2] = [
        (
            Mechanism::Sha1,
            [
                "fyko+d2lbbFgONRv9qkxdawL",
                "3rfcNHYJY1ZVvWVs7j",
                "QSXCR+Q6sek8bf92",
                "p=v0X8v3Bz2T0CJGbJQyF0X+HI4Ts=",
                "v=rmF9pqV8S7suAoZWja4dJRkFsKQ=",
            ],
        ),
        (
            Mechanism::Sha256,
            [
                "rOprNGfwEbeRWgbNEkqO",
                "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0",
                "W22ZaJ0SNY7soEsUEjb6gQ==",
                "p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=",
                "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=",
            ],
        ),
    ];

    fn stored(keys: &Keys) -> DocBuf {
        let Salting { mechanism, salt, iterations } = &keys.salting;
        raw! { mechanism.name() => raw! {
            "iterationCount" => *iterations as i32, "salt" => BASE64.encode(salt),
            "storedKey" => BASE64.encode(mechanism.hash(&keys.client)), "serverKey" => BASE64.encode(&keys.server),
        } }
    }

    #[test]
    fn both_sides_give_the_messages_of_the_rfcs() {
        for (mechanism, [first, second, salt, proof, signature]) in EXAMPLES {
            let salting = Salting { mechanism, salt: BASE64.decode(salt).unwrap(), iterations: 4096 };
            let (keys, prover) = (salting.stretch("pencil"), Prover::new("user", first.to_owned()));
            let greeting = Greeting::parse(prover.greeting().as_bytes()).unwrap();
            let (verifier, challenge) = greeting.challenge(mechanism, stored(&keys).doc(), second).unwrap();
            assert!(prover.salting(mechanism, &challenge) == Some(salting.clone()));
            let (message, expected) = prover.prove(&keys, &challenge);
            assert!(message.ends_with(proof), "{message}");
            let (learnt, answer) = verifier.verify(message.as_bytes()).unwrap();
            assert_eq!((&*answer, &*expected, learnt.client), (signature, signature, keys.client));
            let (guess, _) = prover.prove(&salting.stretch("pen"), &challenge);
            assert!(verifier.verify(guess.as_bytes()).is_none());
        }
    }

    #[test]
    fn a_weak_or_foreign_challenge_gets_no_proof() {
        let prover = Prover::new("user", "abc".to_owned());
        for challenge in
            ["r=abcd,s=AAAA,i=4095", "r=xbcd,s=AAAA,i=4096", "r=abcd,s=AAAA,i=4000000000", "r=abcd"]
        {
            assert!(prover.salting(Mechanism::Sha256, challenge).is_none(), "{challenge}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

        #[test]
        fn any_name_arrives_as_it_was(name in "[=,2C3Dé\\PC]{1,12}") {
            let greeting = Greeting::parse(Prover::new(&name, nonce()).greeting().as_bytes());
            prop_assert_eq!(greeting.unwrap().user, name);
        }

        #[test]
        fn no_altered_proof_logs_in(at in 0usize..80, byte: u8, length in 0usize..90) {
            let keys = Salting { mechanism: Mechanism::Sha256, salt: vec![1], iterations: 1 }.stretch("pencil");
            let prover = Prover::new("user", "abc".to_owned());
            let greeting = Greeting::parse(prover.greeting().as_bytes()).unwrap();
            let (verifier, challenge) = greeting.challenge(Mechanism::Sha256, stored(&keys).doc(), "d").unwrap();
            let right = prover.prove(&keys, &challenge).0.into_bytes();
            let mut altered = right.clone();
            altered[at % right.len()] = byte;
            altered.resize(length.max(right.len() - 4), b'A');
            prop_assert_eq!(verifier.verify(&altered).is_some(), altered == right);
            prop_assert!(Greeting::parse(&altered).is_none());
        }
    }
}

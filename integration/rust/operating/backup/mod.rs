//! Backups and restores, while a bank's clients go on.

mod point;
mod slices;
mod whole;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};

use bson::{Document, doc};
use futures_util::future::join_all;

use crate::harness::{Db, Transaction, code, eventually, has_label, number};

const ACCOUNTS: i64 = 200;
const BALANCE: i64 = 1000;

/// `accounts` has its `_id`s below 100 on rs0, and `transfers` is sharded by a hash.
async fn open_bank(db: &Db) {
    db.ranged("accounts", "branch", &[100]).await;
    db.shard("transfers", doc! { "_id": "hashed" }).await;
    db.insert("accounts", (0..ACCOUNTS).map(|id| doc! { "_id": id, "branch": id, "balance": BALANCE })).await;
}

/// Runs `work` while clients transfer money, and take accounts to other branches.
async fn under_transfers<T>(db: &Db, work: impl Future<Output = T>) -> T {
    let (is_over, count) = (AtomicBool::new(false), AtomicI64::new(0));
    let client = async |seed: i64| {
        for round in (seed * 1_000_000..).take_while(|_| !is_over.load(Relaxed)) {
            let (from, to, mut transaction) =
                (round * 7 % ACCOUNTS, (round * 31 + 101) % ACCOUNTS, Transaction::new());
            let update = |id: i64, change: Document| doc! { "update": "accounts", "updates": [{ "q": { "_id": id }, "u": change }] };
            let mut is_open = true;
            for statement in [
                update(from, doc! { "$inc": { "balance": -1 } }),
                update(to, doc! { "$inc": { "balance": 1 }, "$set": { "branch": round * 13 % ACCOUNTS } }),
                doc! { "insert": "transfers", "documents": [{ "_id": round, "from": from, "to": to }] },
            ] {
                if is_open {
                    let reply = transaction.reply(db, statement).await;
                    is_open = code(&reply).is_none();
                    assert!(is_open || has_label(&reply, "TransientTransactionError"), "{reply}");
                }
            }
            match is_open {
                true => _ = count.fetch_add(transaction.outcome(db).await.into(), Relaxed),
                false => _ = db.admin_reply(transaction.ending("abortTransaction")).await,
            }
        }
    };
    let working = async {
        eventually("money has moved", async || count.load(Relaxed) >= 10).await;
        let (done, before) = (work.await, count.load(Relaxed));
        eventually("money still moves", async || count.load(Relaxed) > before).await;
        is_over.store(true, Relaxed);
        done
    };
    tokio::join!(working, join_all((0..2).map(client))).0
}

/// Checks that each balance is just what the transfers make it.
async fn assert_balanced(db: &Db) {
    let (mut balances, transfers) = (vec![BALANCE; ACCOUNTS as usize], db.find("transfers", doc! {}).await);
    for transfer in &transfers {
        balances[number(transfer, "from") as usize] -= 1;
        balances[number(transfer, "to") as usize] += 1;
    }
    let accounts = db.find("accounts", doc! {}).await;
    assert_eq!(Vec::from_iter(accounts.iter().map(|account| number(account, "balance"))), balances);
    assert!(transfers.len() >= 10);
}

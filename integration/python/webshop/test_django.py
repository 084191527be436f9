"""Django's ORM gives the same results on sharded collections as on unsharded ones."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from bson import ObjectId
from django.core.management import call_command
from django.db import IntegrityError, connection
from django.db.models import Count, F, Sum, UniqueConstraint
from django_mongodb_backend import transaction
from pymongo.errors import DuplicateKeyError
from webshop.models import Customer, Line, Lock, Order, Product

REFUSED = "IntegrityError"


def pk(n):
    """Customers have fixed ids, so that the test knows which shard has their orders."""
    return ObjectId(f"{n:024x}")


# No key is `_id` or part of a unique index, so no shard can enforce a constraint by itself.
# The ranged keys put region or customer 0 on the first shard, 1 on the second, and so on.
KEYS = {
    Customer: ({"region": 1}, [1, 2]),
    Product: ({"category": "hashed"}, []),
    Order: ({"customer_id": 1}, [pk(1), pk(2)]),
    Line: ({"warehouse": "hashed"}, []),
    Lock: ({"worker": "hashed"}, []),
}


def shard(db, shards):
    admin = db.client.admin
    for model, (key, cuts) in KEYS.items():
        namespace = db[model._meta.db_table].full_name
        admin.command("shardCollection", namespace, key=key)
        for cut, to in zip(cuts, shards[1:]):
            point = dict.fromkeys(key, cut)
            admin.command("split", namespace, middle=point)
            admin.command("moveChunk", namespace, find=point, to=to, _waitForDelete=True)


def holders(db, model, **query):
    """Asks the router, because reading a shard directly would make it warn and hold back moves."""
    find = {"find": model._meta.db_table, "filter": query}
    stages = db.command("explain", find)["executionStats"]["executionStages"]
    return [part["shardName"] for part in stages["shards"] if part["nReturned"]]


def migrate(db):
    connection.close_pool()
    connection.settings_dict["NAME"] = db.name
    call_command("migrate", run_syncdb=True, verbosity=0)


def rows(model, *fields):
    return list(model.objects.order_by(*fields).values_list(*fields))


def contents():
    """Generated ids differ between runs, so joins put natural keys in their place."""
    return {
        "customers": rows(Customer, "email", "region", "spent"),
        "products": rows(Product, "slug", "category", "stock"),
        "orders": rows(Order, "number", "cancelled", "customer__email"),
        "lines": rows(Line, "order__number", "product__slug", "warehouse"),
        "locks": rows(Lock, "name", "worker"),
    }


def stock_up():
    Customer.objects.bulk_create(Customer(pk(n), f"c{n}@example.com", n % 3) for n in range(6))
    Product.objects.bulk_create(Product(slug=f"p{n}", category=f"kind{n}") for n in range(12))
    return [buy(n % 3, n, [f"p{n}", f"p{n + 6}"]) for n in range(6)]


@transaction.atomic
def buy(customer, number, slugs):
    Customer.objects.filter(pk=pk(customer)).update(spent=F("spent") + len(slugs))
    Product.objects.filter(slug__in=slugs).update(stock=F("stock") - 1)
    order = Order.objects.create(customer_id=pk(customer), number=number)
    for n, slug in enumerate(slugs):
        order.line_set.create(product=Product.objects.get(slug=slug), warehouse=number + 6 * n)
    return order.line_set.count()


def save(instance, **changes):
    for field, value in changes.items():
        setattr(instance, field, value)
    instance.save()


def reassign_by_save(number, customer):
    save(Order.objects.get(number=number), customer_id=pk(customer))


def reassign_by_update(number, customer):
    return Order.objects.filter(number=number).update(customer_id=pk(customer))


@transaction.atomic
def reassign_and_fail(number, customer):
    reassign_by_save(number, customer)
    Lock.objects.create(name="billing", worker=2)


def race_for(email):
    start = Barrier(6)

    def sign_up(n):
        start.wait()
        customer, created = Customer.objects.get_or_create(email=email, defaults={"region": n % 3})
        return customer.pk, created

    with ThreadPoolExecutor(start.parties) as pool:
        ids, created = zip(*pool.map(sign_up, range(start.parties)))
    # Any thread may win, so its customer mustn't stay for the comparison.
    stored, _ = Customer.objects.filter(email=email).delete()
    return {"created": sum(created), "seen": len(set(ids)), "stored": stored}


def edit_schema(change, *arguments):
    with connection.schema_editor() as editor:
        getattr(editor, change)(*arguments)


def constraints(step):
    customers, products, locks = Customer.objects, Product.objects, Lock.objects
    for n in range(3):
        step(REFUSED, customers.create, email="c0@example.com", region=n)
        step(REFUSED, products.create, slug="p0", category=f"kind{n}")
        step(REFUSED, save, customers.get(pk=pk(n + 1)), email="c0@example.com")
    step(REFUSED, products.bulk_create, [Product(slug=s, category=s) for s in ("a", "p1", "b")])
    step(["a"], list, products.filter(slug__in=["a", "b"]).values_list("slug", flat=True))

    step(True, lambda: bool(locks.create(name="billing", worker=0)))
    for worker in range(3):
        step(REFUSED, locks.create, name="billing", worker=worker)
    step(1, lambda: locks.filter(name="billing").delete()[0])
    step(True, lambda: locks.get_or_create(name="billing", defaults={"worker": 1})[1])
    step(False, lambda: locks.get_or_create(name="billing", defaults={"worker": 2})[1])
    step(True, lambda: locks.update_or_create(name="mail", defaults={"worker": 0})[1])
    step(False, lambda: locks.update_or_create(name="mail", defaults={"worker": 2})[1])
    step({"created": 1, "seen": 1, "stored": 1}, race_for, "new@example.com")


def purchases(step):
    before = contents()
    step(REFUSED, buy, 1, 0, ["p1", "p2"])
    step(REFUSED, buy, 1, 6, ["p1", "p2", "p1"])
    step(before, contents)
    step(1, Order.objects.filter(number=5).update, cancelled=True)
    step(1, buy, 0, 5, ["p3"])
    step(REFUSED, Order.objects.filter(number=5).update, cancelled=False)
    step(13, Product.objects.update, stock=F("stock") * 2)
    step({"spent__sum": 13}, Customer.objects.aggregate, Sum("spent"))
    counted = Customer.objects.annotate(orders=Count("order")).order_by("-orders", "email")
    step([3, 2, 2, 0], list, counted.values_list("orders", flat=True)[:4])


def reassignments(step, check_order_is_on):
    check_order_is_on(0)
    for customer, expected, reassign in [
        (1, None, reassign_by_save),
        (2, 1, reassign_by_update),
        (0, None, transaction.atomic(reassign_by_save)),
        (1, 1, transaction.atomic(reassign_by_update)),
    ]:
        step(expected, reassign, 0, customer)
        check_order_is_on(customer)
    step(REFUSED, reassign_and_fail, 0, 2)
    check_order_is_on(1)
    step(REFUSED, Order.objects.create, customer_id=pk(0), number=0)
    step(5, Order.objects.exclude(customer_id=pk(0)).update, customer_id=pk(2))
    check_order_is_on(2)


def schema_changes(step):
    # Two lines have `p3`, and the schema editor doesn't wrap the driver's error for that.
    sold_once = UniqueConstraint(fields=["product"], name="sold_once")
    step("DuplicateKeyError", edit_schema, "add_constraint", Line, sold_once)
    step(1, lambda: Line.objects.filter(order__number=3, warehouse=3).get().delete()[0])
    step(None, edit_schema, "add_constraint", Line, sold_once)
    for number in range(6, 9):
        step(REFUSED, buy, 0, number, ["p0"])
    step(None, edit_schema, "remove_constraint", Line, sold_once)
    step(1, buy, 0, 6, ["p0"])


def deletions(step):
    cascade = {"webshop.Customer": 1, "webshop.Order": 5, "webshop.Line": 10}
    step((16, cascade), transaction.atomic(Customer.objects.get(pk=pk(2)).delete))
    step(3, lambda: Product.objects.filter(slug__in=["p3", "a"]).delete()[0])
    step(1, buy, 1, 0, ["p1"])


def scenario(check_order_is_on):
    """Returns each step's outcome, and all that the shop holds after each part."""
    transcript = []

    def step(expected, action, *arguments, **options):
        try:
            outcome = action(*arguments, **options)
        except (IntegrityError, DuplicateKeyError) as error:
            # The index that refused is compared too, so that both sides fail for one reason.
            details = (error.__cause__ if isinstance(error, IntegrityError) else error).details
            transcript.append(details.get("writeErrors", [details])[0].get("keyPattern"))
            outcome = type(error).__name__
        assert outcome == expected
        transcript.append(outcome)

    step([2] * 6, stock_up)
    for part in (
        constraints,
        purchases,
        lambda step: reassignments(step, check_order_is_on),
        schema_changes,
        deletions,
    ):
        part(step)
        transcript.append(contents())
    return transcript


def test_a_sharded_shop_behaves_as_an_unsharded_one(new_database, shards, request):
    request.addfinalizer(connection.close_pool)
    plain, sharded = new_database(), new_database()

    def check_order_is_on(n):
        assert holders(sharded, Order, number=0) == [shards[n]]

    migrate(plain)
    expected = scenario(lambda n: None)
    migrate(sharded)
    shard(sharded, shards)
    assert scenario(check_order_is_on) == expected
    for model in KEYS:
        assert len(holders(sharded, model)) > 1, model

"""A small shop that knows nothing about shards."""

from django.db import models


class Customer(models.Model):
    email = models.EmailField(unique=True)
    region = models.IntegerField()
    spent = models.IntegerField(default=0)


class Product(models.Model):
    slug = models.SlugField(unique=True)
    category = models.CharField(max_length=20)
    stock = models.IntegerField(default=10)


class Order(models.Model):
    customer = models.ForeignKey(Customer, models.CASCADE)
    number = models.IntegerField()
    cancelled = models.BooleanField(default=False)

    class Meta:
        constraints = (
            models.UniqueConstraint(
                fields=["number"], condition=models.Q(cancelled=False), name="live_number"
            ),
        )


class Line(models.Model):
    order = models.ForeignKey(Order, models.CASCADE)
    product = models.ForeignKey(Product, models.CASCADE)
    warehouse = models.IntegerField()

    class Meta:
        unique_together = (("order", "product"),)


class Lock(models.Model):
    name = models.CharField(primary_key=True, max_length=20)
    worker = models.IntegerField()

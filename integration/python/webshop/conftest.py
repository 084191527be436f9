"""Django has to be set up before a test can import the models."""

import os

import django
from django.conf import settings

settings.configure(
    INSTALLED_APPS=["webshop"],
    DEFAULT_AUTO_FIELD="django_mongodb_backend.fields.ObjectIdAutoField",
    DATABASES={
        "default": {
            "ENGINE": "django_mongodb_backend",
            "HOST": os.environ["MONGODB_URI"],
            "NAME": "replaced_by_each_run",
            "OPTIONS": {"socketTimeoutMS": 60_000},
        }
    },
)
django.setup()

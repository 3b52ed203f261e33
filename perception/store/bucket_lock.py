"""TRANSITION."""

from gtpipe.perception.store.transaction import check_may_write as check_may_write

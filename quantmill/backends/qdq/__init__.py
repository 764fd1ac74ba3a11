"""Writes a plan as a QDQ model. This is the only place where Q and DQ nodes are made."""

from jagrec.compat.importer import take_over

take_over(__name__)

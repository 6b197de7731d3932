"""The integer forms, by class of operator. Importing a module registers those in it."""

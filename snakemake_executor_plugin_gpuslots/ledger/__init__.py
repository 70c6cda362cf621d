"""The files through which runs tell each other what they hold and want, and other tools' locks."""
